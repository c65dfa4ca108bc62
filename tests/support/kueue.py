"""Kueue's queues, and a player of the states that Kueue puts work in."""

from functools import cache

import yaml

from gpu_spawner.core.model.quantity import format_amount
from tests.support.kueue_states import ADMITTED, WAITING
from tests.support.manifests import GPU
from tests.support.player import Player, owned_by

WRAPPER = "AppWrapper.workload.codeflare.dev"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


@cache
def recorded(shared):
    text = (shared / "contracts/kueue-states.yaml").read_text()
    return {found["state"]: found for found in yaml.load_all(text, yaml.CSafeLoader)}


def _object(kind, name, **spec):
    header = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind}
    return header | {"metadata": {"name": name}, "spec": spec}


def local_queue(name, cluster_queue):
    return _object("LocalQueue", name, clusterQueue=cluster_queue)


def queues(cluster, team, quota, resource=GPU):
    """A team's LocalQueue. Its ClusterQueue and flavor have the namespace's name."""
    name = cluster.namespace
    flavor = {"name": name, "resources": [{"name": resource, "nominalQuota": quota}]}
    group = {"coveredResources": [resource], "flavors": [flavor]}
    return [
        _object("ResourceFlavor", name),
        _object("ClusterQueue", name, namespaceSelector={}, resourceGroups=[group]),
        local_queue(team, name),
    ]


def pod_of(owner):
    return owner if owner["kind"] == "Pod" else owner["spec"]["components"][0]["template"]


def play(cluster, state, owner):
    """Put a wrapper or a labelled pod, and its Workload, in one of Kueue's states."""
    meta = owner["metadata"]
    name = f"{owner['kind'].lower()}-{meta['name']}-{meta['uid'][:5]}"
    if not cluster.get("Workload", name):
        spec = state["workload"]["spec"] | {"queueName": meta["labels"][QUEUE_LABEL]}
        workload = _object("Workload", name, **spec)
        workload["metadata"]["labels"] = {"kueue.x-k8s.io/job-uid": meta["uid"]}
        cluster.create(owned_by(owner, workload))
    status = {"admission": None} | state["workload"]["status"]
    cluster.patch("Workload", name, {"status": status}, subresource="status")
    pod_name = pod_of(owner)["metadata"]["name"]
    if owner["kind"] == "Pod":
        if status["admission"]:
            cluster.patch("Pod", pod_name, {"spec": {"schedulingGates": None}})
        return
    if "pod" not in state:
        cluster.delete("Pod", pod_name)
    elif not cluster.get("Pod", pod_name):
        cluster.create(owned_by(owner, pod_of(owner)))
    status = state["appwrapper"]["status"]
    cluster.patch(WRAPPER, meta["name"], {"status": status}, subresource="status")


class KueuePlayer(Player):
    """`kind` is `WRAPPER`, or "Pod" for a Kueue that has no AppWrapper controller."""

    def __init__(self, cluster, states, kind, quota, resource=GPU):
        super().__init__(cluster, resource, quota)
        self._states, self._kind = states, kind
        self._played = {}
        self._reported = None

    def step(self):
        for owner in self.in_line(self._kind, QUEUE_LABEL):
            if self._played.get(owner["metadata"]["uid"], WAITING) == WAITING:
                self._play(ADMITTED if self.admit(owner, pod_of(owner)) else WAITING, owner)
        self._report(sum(self.admitted.values()))

    def preempt(self, name):
        with self.lock:
            owner = self.cluster.get(self._kind, name)
            del self.admitted[owner["metadata"]["uid"]]
            self._play("preempted", owner)

    def _play(self, state, owner):
        if self._played.get(uid := owner["metadata"]["uid"]) != state:
            play(self.cluster, self._states[state], owner)
            self._played[uid] = state

    def _report(self, used):
        if used != self._reported:
            name = self.cluster.namespace
            total = {"name": self.resource, "total": format_amount(self.resource, used)}
            status = self._states[WAITING]["clusterqueue"]["status"]
            status = status | {"flavorsReservation": [{"name": name, "resources": [total]}]}
            self.cluster.patch("ClusterQueue", name, {"status": status}, subresource="status")
            self._reported = used
