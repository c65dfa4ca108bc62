"""Budgets as manifests, and what a real cluster has charged to one."""


def budget(name="grant", **spec):
    return {
        "apiVersion": "gpu-spawner.internal/v1",
        "kind": "Budget",
        "metadata": {"name": name},
        "spec": {"team": "default", "hours": 1} | spec,
    }


def stored(cluster, name="grant"):
    """Each account in the status, by user."""
    found = cluster.get("Budget", name).get("status", {}).get("accounts", ())
    return {one.get("user", ""): one for one in found}
