from collections import Counter
from contextlib import closing

import pytest

from tests.support.manifests import GPU, pod


class History:
    """Every pod that the namespace has had, replayed from the API server's own watch."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._path = f"/api/v1/namespaces/{cluster.namespace}/pods"
        self._since = cluster.plane.api.get(self._path)["metadata"]["resourceVersion"]

    def replay(self):
        """The most GPUs that pods had at once, and how often a pod of each name was created."""
        self._cluster.create(pod("end-of-history"))
        held, peak, created = {}, 0, Counter()
        with closing(
            self._cluster.plane.api.watch(self._path, resourceVersion=self._since)
        ) as events:
            for event in events:
                meta, spec = event["object"]["metadata"], event["object"]["spec"]
                if meta["name"] == "end-of-history":
                    return peak, created
                created[meta["name"]] += event["type"] == "ADDED"
                gpus = int(spec["containers"][0]["resources"].get("limits", {}).get(GPU, 0))
                held[meta["uid"]] = 0 if event["type"] == "DELETED" else gpus
                peak = max(peak, sum(held.values()))
        raise AssertionError("the watch ended early")


@pytest.fixture
def history(cluster):
    return History(cluster)
