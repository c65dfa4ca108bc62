"""A player of MCAD's states, in the words of its source."""

from dataclasses import dataclass

from tests.support.manifests import subtree
from tests.support.player import Player, owned_by

TREE = "teams"


@dataclass(frozen=True)
class Release:
    wrapper: str
    subtrees: str
    subresource: str | None
    refusal: tuple[str, str]
    default_namespace: str | None  # of an object that names none; None is the wrapper's


OF_2023 = Release(
    "AppWrapper.mcad.ibm.com",
    "ibm.com/v1",
    None,
    ("AppWrapperNotRunnable.", "Insufficient resources to dispatch AppWrapper."),
    "default",
)
V1_40 = Release(
    "AppWrapper.workload.codeflare.dev",
    "quota.codeflare.dev/v1alpha1",
    "status",
    ("quota limit exceeded", "Insufficient quota and/or resources to dispatch AppWrapper."),
    None,
)


def tree(team, amounts, api_version="ibm.com/v1"):
    parts = subtree("root", {"root": amounts}), subtree("teams", {team: amounts}, "root", [team])
    return [part | {"apiVersion": api_version} for part in parts]


def _condition(type_, reason="", message=""):
    return {"type": type_, "status": "True", "reason": reason, "message": message}


_AT_THE_FRONT = [
    _condition("Init"),
    _condition("Queueing", "AwaitingHeadOfLine"),
    _condition("HeadOfLine", "FrontOfQueue."),
]
_DISPATCHED = _condition("Dispatched", "AppWrapperRunnable")
_EVICTED = _condition("Backoff", "PreemptionTriggered")


class McadPlayer(Player):
    def __init__(self, cluster, release, quota, resource):
        super().__init__(cluster, resource, quota)
        self._release = release

    def step(self):
        for wrapper in self.in_line(self._release.wrapper):
            history = wrapper.get("status", {}).get("conditions", [])
            if any(one["type"] == "Dispatched" for one in history):
                continue
            pod = wrapper["spec"]["resources"]["GenericItems"][0]["generictemplate"]
            if TREE in wrapper["metadata"].get("labels", {}) and self.admit(wrapper, pod):
                # An old Backoff outlives dispatch.
                self._write(wrapper, "Running", *(history or _AT_THE_FRONT), _DISPATCHED)
                namespace = self._release.default_namespace or self.cluster.namespace
                pod["metadata"].setdefault("namespace", namespace)
                self.cluster.create(owned_by(wrapper, pod))
            elif not history:
                backoff = _condition("Backoff", *self._release.refusal)
                self._write(wrapper, "Pending", *_AT_THE_FRONT, backoff)

    def preempt(self, name):
        with self.lock:
            wrapper = self.cluster.get(self._release.wrapper, name)
            self._write(wrapper, "Pending", *wrapper["status"]["conditions"], _EVICTED)
            self.cluster.delete("Pod", name)

    def _write(self, wrapper, state, *conditions):
        status = {
            "state": state,
            "canrun": state == "Running" or None,
            "queuejobstate": conditions[-1]["type"],
            "conditions": conditions,
        }
        release, name = self._release, wrapper["metadata"]["name"]
        self.cluster.patch(release.wrapper, name, {"status": status}, None, release.subresource)
