"""Kueue's queues, and a player of the states that Kueue puts work in."""

import json
import time
from copy import deepcopy
from functools import cache

import yaml

from gpu_spawner.core.model.resources import format_amount
from gpu_spawner.formats.kind import micro_time
from tests.support import kueue_webhook
from tests.support.kueue_states import ADMITTED, WAITING
from tests.support.kueue_webhook import QUEUE_LABEL
from tests.support.manifests import GPU
from tests.support.player import Player, owned_by

WRAPPER = "AppWrapper.workload.codeflare.dev"
NAMESPACE = "kueue-system"
LEASE = "c1f6bfd2.kueue.x-k8s.io"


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


def lease(holder, renewed=None):
    """It lasts a minute, and not Kueue's 15 s, so that a busy machine does not make it lapse."""
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 60}
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": LEASE, "namespace": NAMESPACE},
        "spec": spec | {"renewTime": micro_time(renewed or time.time())},
    }


def configuration(namespace=NAMESPACE, **resources):
    """The ConfigMap that Kueue's manifests and its chart install."""
    text = yaml.safe_dump({"kind": "Configuration", "resources": resources})
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "kueue-manager-config", "namespace": namespace},
        "data": {"controller_manager_config.yaml": text},
    }


def _workload_name(owner):
    meta = owner["metadata"]
    return f"{owner['kind'].lower()}-{meta['name']}-{meta['uid'][:5]}"


def pod_of(owner):
    return owner if owner["kind"] == "Pod" else owner["spec"]["components"][0]["template"]


def play(cluster, state, owner):
    """Put a wrapper or a labelled pod, and its Workload, in one of Kueue's states."""
    meta, name = owner["metadata"], _workload_name(owner)
    if not cluster.get("Workload", name):
        spec = state["workload"]["spec"] | {"queueName": meta["labels"][QUEUE_LABEL]}
        workload = _object("Workload", name, **spec)
        workload["metadata"]["labels"] = {"kueue.x-k8s.io/job-uid": meta["uid"]}
        cluster.create(owned_by(owner, workload))
    status = {"admission": None} | state["workload"]["status"]
    # A time limit counts from this, and the recorded one is long past.
    now = {"lastTransitionTime": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
    status["conditions"] = [
        one | now if one["type"] == "Admitted" else one for one in status.get("conditions", ())
    ]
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


def _requests(owner):
    resources = pod_of(owner)["spec"]["containers"][0].get("resources", {})
    return resources.get("limits", {}) | resources.get("requests", {})


def _with_condition(state, type_, **fields):
    state = deepcopy(state)
    conditions = state["workload"]["status"]["conditions"]
    next(one for one in conditions if one["type"] == type_).update(fields)
    return state


def without_a_reason(states):
    """The state of a Workload that Kueue has set aside unseen, because one like it did not fit."""
    state = deepcopy(states[WAITING])
    state["workload"]["status"] = {"conditions": []}
    return state


def _once_deactivated(state):
    """Kueue records that as an eviction, even of a waiter, until the next admission."""
    state = deepcopy(state)
    status = state["workload"]["status"]
    said = {"status": "True", "reason": "Deactivated", "message": "The workload is deactivated"}
    if status.get("admission"):
        said = {
            "status": "False",
            "reason": "QuotaReserved",
            "message": f"Previously: {said['message']}",
        }
    evicted = {"type": "Evicted", "lastTransitionTime": "2026-01-01T00:00:00Z"} | said
    status["conditions"] = [*status.get("conditions", ()), evicted]
    return state


class KueuePlayer(Player):
    """`kind` is `WRAPPER`, or "Pod" for a Kueue that has no AppWrapper controller.

    Inside its `with` block it holds Kueue's Lease and serves Kueue's webhook. `ignores` names the
    resources that this Kueue is configured to leave out of its quota.
    """

    def __init__(self, cluster, states, kind, quota, resource=GPU, ignores=()):
        super().__init__(cluster, resource, quota)
        self._states, self._kind, self._ignores = states, kind, set(ignores)
        self._played = {}
        self._evicted, self._deactivated = set(), set()
        self._did_not_fit = {}  # the uid of the first request of each shape
        self._reported = None
        self._webhook = kueue_webhook.serving(cluster)
        self._renew_at = 0

    def __enter__(self):
        self.cluster.ensure_namespace(NAMESPACE)
        if not self.cluster.get("Lease", LEASE, NAMESPACE):
            self.cluster.create(lease("kueue"))
        self._webhook.__enter__()
        return super().__enter__()

    def __exit__(self, *exc_info):
        try:
            super().__exit__(*exc_info)
        finally:
            self._webhook.__exit__(None, None, None)
        self.cluster.patch("Lease", LEASE, lease(""), NAMESPACE)

    def step(self):
        if time.monotonic() > self._renew_at:
            self._renew_at = time.monotonic() + 2
            self.cluster.patch("Lease", LEASE, lease("kueue"), NAMESPACE)
        owners = self.in_line(self._kind, QUEUE_LABEL)
        if sum(self.admitted.values()) < (self._reported or 0):
            self._did_not_fit = {}
        for owner in owners:
            uid = owner["metadata"]["uid"]
            if uid in self.admitted or uid in self._evicted:
                continue
            workload = self.cluster.get("Workload", _workload_name(owner))
            if workload and not workload["spec"].get("active", True):
                self._deactivated.add(uid)
                state = self._states[WAITING]
            else:
                state = self._judge(owner)
            self._play(_once_deactivated(state) if uid in self._deactivated else state, owner)
        self._report(sum(self.admitted.values()))

    def _judge(self, owner):
        uid, requests = owner["metadata"]["uid"], _requests(owner)
        if uncovered := sorted(requests.keys() - self._covered() - self._ignores):
            message = f"resource {uncovered[0]} unavailable in ClusterQueue"
            state = _with_condition(
                self._states[WAITING], "QuotaReserved", reason="Pending", message=message
            )
        elif self.admit(owner, pod_of(owner)):
            return self._states[ADMITTED]
        else:
            state = self._states[WAITING]
        # Like requests have one hash, which includes the pod set's name. A wrapper's is its own.
        shape = json.dumps(requests, sort_keys=True) if self._kind == "Pod" else uid
        is_first = self._did_not_fit.setdefault(shape, uid) == uid
        return state if is_first else without_a_reason(self._states)

    def _covered(self):
        groups = self.cluster.get("ClusterQueue", self.cluster.namespace)["spec"]["resourceGroups"]
        return {resource for group in groups for resource in group["coveredResources"]}

    def preempt(self, name):
        self._evict(name, "Preempted", "Preempted to accommodate a workload")

    def time_out(self, name):
        why = "The workload is deactivated due to exceeding the maximum execution time"
        self._evict(name, "DeactivatedDueToMaximumExecutionTimeExceeded", why)

    def _evict(self, name, reason, message):
        """A plain pod is marked and deleted, and its Workload goes with it."""
        state = _with_condition(
            self._states["preempted"], "Evicted", reason=reason, message=message
        )
        with self.lock:
            owner = self.cluster.get(self._kind, name)
            del self.admitted[owner["metadata"]["uid"]]
            self._evicted.add(owner["metadata"]["uid"])
            self._play(state, owner)
            if self._kind == "Pod":
                mark = {"type": "TerminationTarget", "status": "True", "message": message}
                status = {"conditions": [mark | {"reason": f"WorkloadEvictedDueTo{reason}"}]}
                self.cluster.patch("Pod", name, {"status": status}, subresource="status")
                self.cluster.delete("Pod", name)
                self.cluster.delete("Workload", _workload_name(owner))

    def _play(self, state, owner):
        if self._played.get(uid := owner["metadata"]["uid"]) != state:
            play(self.cluster, state, owner)
            self._played[uid] = state

    def _report(self, used):
        if used != self._reported:
            name = self.cluster.namespace
            total = {"name": self.resource, "total": format_amount(self.resource, used)}
            status = self._states[WAITING]["clusterqueue"]["status"]
            status = status | {"flavorsReservation": [{"name": name, "resources": [total]}]}
            self.cluster.patch("ClusterQueue", name, {"status": status}, subresource="status")
            self._reported = used
