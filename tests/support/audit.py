"""What must hold after any fault."""

from collections import Counter
from contextlib import closing

from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, pod, wrapper
from tests.support.waiting import eventually


class Audit:
    """It replays every pod that the namespace has had, from the API server's own watch."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._path = f"/api/v1/namespaces/{cluster.namespace}/pods"
        self.restart()

    def restart(self):
        """Count from the pods that exist now. A restarted API server remembers no earlier event."""
        listing = self._cluster.plane.api.get(self._path)
        self._since, self._first = listing["metadata"]["resourceVersion"], listing["items"]

    def passes(self, *, most_gpus, pods, team=None):
        """`pods` names those that were created, each as often as it should have been."""
        __tracebackhide__ = True
        eventually(lambda: not self._orphans())
        self._line_moves(team)
        peak, created = self._replay()
        assert peak <= most_gpus, "a hard limit was passed"
        assert created == Counter(pods), "something was lost, or admitted twice"

    def most_gpus(self, team=None):
        """The most that pods held at one time, for a test that cannot say which were created."""
        self._line_moves(team)
        return self._replay()[0]

    def _orphans(self):
        wrappers = {one["metadata"]["uid"]: one for one in self._cluster.list("AppWrapper")}
        admitted = {uid for uid, one in wrappers.items() if one.get("status", {}).get("canrun")}
        return [
            found["metadata"]["name"]
            for kind, owners in (("Pod", admitted), ("Secret", wrappers))
            for found in self._cluster.list(kind)
            for owner in found["metadata"].get("ownerReferences", ())
            if owner["uid"] not in owners
        ]

    def _line_moves(self, team):
        """Check that new work gets a GPU once the rest have left."""
        cluster = self._cluster
        held = cluster.list("AppWrapper")
        # Those that wait go first, so that none of them starts in passing.
        for one in sorted(held, key=lambda one: one.get("status", {}).get("canrun", False)):
            cluster.delete("AppWrapper", one["metadata"]["name"])
        cluster.create(wrapper("last", pod("last", 1), team=team))
        reaches(cluster, "last", timeout=60, running=1)

    def _replay(self):
        held = {found["metadata"]["uid"]: _gpus(found) for found in self._first}
        peak, created = 0, Counter(found["metadata"]["name"] for found in self._first)
        watch = self._cluster.plane.api.watch(self._path, resourceVersion=self._since)
        with closing(watch) as events:
            for event in events:
                assert event["type"] != "ERROR", event
                meta = event["object"]["metadata"]
                held[meta["uid"]] = 0 if event["type"] == "DELETED" else _gpus(event["object"])
                peak = max(peak, sum(held.values()))
                if meta["name"] == "last":
                    return peak, created
                if event["type"] == "ADDED":
                    created[meta["name"]] += 1
        raise AssertionError("the watch ended early")


def _gpus(found):
    return int(found["spec"]["containers"][0]["resources"].get("limits", {}).get(GPU, 0))
