"""Our own account of the states that Kueue puts work in, with only the fields that we read.

Each has the name and the shape of a recorded state, so the player takes either.
"""

from tests.support.manifests import GPU, pod_spec

WAITING = "waiting for quota"
ADMITTED = "admitted, but no node can hold the pod"
POD_WAITS = "a queue-labelled pod waits behind wrappers"
POD_DELETED = "ten seconds after the pod was deleted by hand, the wrapper still reads Running"


def _condition(type_, true, reason, message=""):
    return {
        "type": type_,
        "status": str(true),
        "reason": reason,
        "message": message,
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }


def _workload(status, gpus, queue):
    pod_set = {"name": "main", "count": 1, "template": {"spec": pod_spec(str(gpus))}}
    return {"spec": {"queueName": queue, "podSets": [pod_set]}, "status": status}


def _held_back(reason, message, *history, gpus=1, queue="team"):
    status = {"conditions": [_condition("QuotaReserved", False, reason, message), *history]}
    wrapper = {"phase": "Suspended", "conditions": [_condition("PodsReady", False, "Suspended")]}
    return {"workload": _workload(status, gpus, queue), "appwrapper": {"status": wrapper}}


def _admitted(*history, gpus=1, pods_ran=True, has_pod=True):
    conditions = [_condition(type_, True, type_) for type_ in ("QuotaReserved", "Admitted")]
    status = {
        "admission": {"clusterQueue": "team", "podSetAssignments": [{"name": "main"}]},
        "conditions": [*conditions, *history],
    }
    wrapper = {"phase": "Running", "conditions": [_condition("PodsReady", pods_ran, "Counted")]}
    state = {"workload": _workload(status, gpus, "team"), "appwrapper": {"status": wrapper}}
    return state | ({"pod": {}} if has_pod else {})


_QUOTA_IN_USE = f"insufficient unused quota for {GPU}"
_ACTIVE = {"status": {"conditions": [_condition("Active", True, "Ready")]}}
_STATES = {
    WAITING: _held_back("Pending", _QUOTA_IN_USE) | {"clusterqueue": _ACTIVE},
    POD_WAITS: _held_back("Pending", _QUOTA_IN_USE),
    "larger than the quota": _held_back(
        "Pending", f"insufficient quota for {GPU}: 9 > maximum capacity", gpus=9
    ),
    "the LocalQueue does not exist": _held_back("Inadmissible", "no such queue", queue="missing"),
    ADMITTED: _admitted(gpus=5, pods_ran=False),
    "running": _admitted(),
    POD_DELETED: _admitted(has_pod=False),
    "preempted": _held_back(
        "Pending", _QUOTA_IN_USE, _condition("Evicted", True, "Preempted", "Preempted")
    ),
    # Kueue keeps the condition, and only its message still says why.
    "admitted again: the pod is new": _admitted(
        _condition("Evicted", False, "QuotaReserved", "Preempted earlier")
    ),
}
MINIMAL = {name: state | {"state": name} for name, state in _STATES.items()}
