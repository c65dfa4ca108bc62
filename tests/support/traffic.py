"""What the API server has been asked, by its own count."""

from prometheus_client.parser import text_string_to_metric_families


def requests_served(cluster, counts):
    """How many requests it has answered for which `counts(labels)` is true."""
    lines = cluster.kubectl("get", "--raw", "/metrics").splitlines()
    totals = "\n".join(line for line in lines if line.startswith("apiserver_request_total{"))
    return sum(
        sample.value
        for family in text_string_to_metric_families(totals)
        for sample in family.samples
        if counts(sample.labels)
    )
