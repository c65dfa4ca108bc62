"""A pod's spec: what it requests, and where it may go."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from typing import Literal

import msgspec

from gpu_spawner.core.model import constraints
from gpu_spawner.core.model.dra import CLASS_RESOURCE, ClaimUse, DeviceRequest
from gpu_spawner.core.model.gpus import MODEL_LABELS
from gpu_spawner.core.model.resources import CPU, MEMORY, POD_SLOT, Resources, is_extended
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.formats.kind import Fields, Quantities, Scalar, amounts, text, texts

_SHARED_UP_TO = 2048  # bytes of amounts. The cache would keep a larger spec after its pod had gone
# How the name of Zero to JupyterHub's scheduler ends.
USER_SCHEDULER = "user-scheduler"
VOLUME_LABELS = "volume.gpu-spawner/"


class Requirements(Fields):
    requests: Quantities = {}
    limits: Quantities = {}

    def requested(self, where: str) -> Resources:
        """Return the requests. As in the API server, a limit stands in for a missing one."""
        limits = amounts(self.limits, f"{where}.limits")
        return Resources({**limits, **amounts(self.requests, f"{where}.requests")})

    def limited(self, where: str) -> Resources:
        return amounts(self.limits, f"{where}.limits")


class Container(Fields):
    resources: Requirements = msgspec.field(default_factory=Requirements)
    restart_policy: str = ""


class Toleration(Fields):
    key: str = ""
    operator: str = ""
    value: Scalar = ""
    effect: str = ""

    def read(self) -> constraints.Toleration:
        operator = self.operator or "Equal"
        return constraints.Toleration(self.key, operator, text(self.value), self.effect)


class Expression(Fields):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[Scalar] = []


class Term(Fields):
    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeSelector(Fields):
    node_selector_terms: list[Term] = []

    def read(self) -> constraints.Selector:
        return constraints.Selector(
            tuple(
                tuple(
                    constraints.Requirement(one.key, one.operator, tuple(map(text, one.values)))
                    for one in (*term.match_expressions, *term.match_fields)
                )
                for term in self.node_selector_terms
            )
        )


class NodeAffinity(Fields):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None


class _LabelSelector(Fields):
    match_labels: dict[str, Scalar] = {}


class _PodTerm(Fields):
    label_selector: _LabelSelector | None = None


class _PodAffinity(Fields):
    required_during_scheduling_ignored_during_execution: list[_PodTerm] = []


class Affinity(Fields):
    node_affinity: NodeAffinity | None = None
    pod_affinity: _PodAffinity | None = None


class Claim(Fields):
    claim_name: str = ""


class Volume(Fields):
    persistent_volume_claim: Claim | None = None


class Gate(Fields):
    name: str = ""


class PodClaim(Fields):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class _Amounts(msgspec.Struct):
    """The parts of a spec that say how much it takes."""

    containers: list[Container]
    init_containers: list[Container]
    overhead: Quantities
    resources: Requirements | None

    def requests(self, where: str) -> Resources:
        """Return the effective request, as kube-scheduler sums it, with the pod's own slot."""
        found = self._sum(where, limits=False)
        if self.resources:
            # At pod level, a lone limit stands in only for what no container requests, and for
            # huge pages, which cannot be overcommitted.
            limits = _pod_level(self.resources.limited(f"{where}.resources"))
            huge = {name: n for name, n in limits.items() if name not in (CPU, MEMORY)}
            requests = amounts(self.resources.requests, f"{where}.resources.requests")
            found = Resources({**limits, **found, **huge, **_pod_level(requests)})
        if self.overhead:
            found += amounts(self.overhead, f"{where}.overhead")
        return (found + POD_SLOT).positive()

    def limits(self, where: str) -> Resources:
        """Return the limits as a ResourceQuota sums them. Overhead adds only to those set."""
        found = self._sum(where, limits=True).positive()
        if self.resources:
            found = Resources({**found, **_pod_level(self.resources.limited(f"{where}.resources"))})
        overhead = amounts(self.overhead, f"{where}.overhead")
        return Resources({name: n + overhead[name] for name, n in found.items() if n})

    def _sum(self, where: str, limits: bool) -> Resources:
        read = Requirements.limited if limits else Requirements.requested
        # Both change in place. Copying them for each container would take quadratic time.
        running, peak = Resources(), Resources()
        for index, container in enumerate(self.init_containers):
            own = read(container.resources, f"{where}.initContainers[{index}].resources")
            for name, amount in own.items():
                peak[name] = max(peak[name], running[name] + amount)
                if container.restart_policy == "Always":
                    running[name] += amount
        for index, container in enumerate(self.containers):
            own = read(container.resources, f"{where}.containers[{index}].resources")
            for name, amount in own.items():
                running[name] += amount
        return running.at_least(peak) if peak else running


class PodSpec(Fields):
    containers: list[Container] = []
    init_containers: list[Container] = []
    overhead: Quantities = {}
    resources: Requirements | None = None
    node_name: str = ""
    scheduler_name: str = ""
    node_selector: dict[str, Scalar] = {}
    affinity: Affinity | None = None
    tolerations: list[Toleration] = []
    priority: int | None = None
    priority_class_name: str = ""
    preemption_policy: str = ""
    scheduling_gates: list[Gate] = []
    volumes: list[Volume] = []
    resource_claims: list[PodClaim] = []

    def requests(self, where: str) -> Resources:
        written = self._amounts()
        # Ignore any error from the cached path. The last line raises it again, with the field's
        # path.
        with suppress(ValueError, msgspec.DecodeError):
            if len(encoded := msgspec.json.encode(written)) <= _SHARED_UP_TO:
                return _shared_requests(encoded)
        return written.requests(where)

    def limits(self, where: str) -> Resources:
        return self._amounts().limits(where)

    def _amounts(self) -> _Amounts:
        return _Amounts(self.containers, self.init_containers, self.overhead, self.resources)

    def placement(self) -> constraints.Placement:
        selectors = []
        if self.node_name:
            selectors.append(
                constraints.Selector.of_labels({constraints.NODE_NAME: self.node_name})
            )
        if self.node_selector:
            selectors.append(constraints.Selector.of_labels(texts(self.node_selector)))
        affinity = self.affinity.node_affinity if self.affinity else None
        if affinity and (required := affinity.required_during_scheduling_ignored_during_execution):
            selectors.append(required.read())
        return constraints.Placement(
            tuple(one.read() for one in self.tolerations), tuple(selectors)
        )

    def _devices(self, where: str) -> list[tuple[str, int]]:
        """Return each container's devices, with how many of each it asks for."""
        asked = (one.resources.requested(where) for one in self.init_containers + self.containers)
        return [(r, n) for own in asked for r, n in own.items() if n and is_extended(r)]

    def _is_claimable(self, devices: list[tuple[str, int]]) -> bool:
        """Return whether a DRA claim could stand in for its limit.

        Two containers would share one claim's devices, and another scheduler may not allocate any.
        The user-scheduler is no obstacle, since a pod that is given a claim is taken from it.
        """
        name = self.scheduler_name
        is_usual = name in ("", "default-scheduler") or name.endswith(USER_SCHEDULER)
        return is_usual and not self.node_name and 0 < len(devices) == len(dict(devices))

    def device_claims(self, made: Mapping[str, str] | None = None) -> tuple[ClaimUse, ...]:
        """Return its DRA claims. `made` has those made from templates, by the pod's names."""
        uses = [
            ClaimUse(
                one.resource_claim_name or (made or {}).get(one.name, ""),
                one.resource_claim_template_name,
            )
            for one in self.resource_claims
        ]
        return (
            *(use for use in uses if not use.shared),
            *dict.fromkeys(u for u in uses if u.shared),
        )

    def claims(self) -> tuple[str, ...]:
        """Return the names of its PersistentVolumeClaims, each once."""
        claims = (volume.persistent_volume_claim for volume in self.volumes)
        return tuple(dict.fromkeys(claim.claim_name for claim in claims if claim))

    def followed_claims(self) -> list[str]:
        """Return the claims to whose other pods it has an affinity."""
        if not (self.affinity and (affinity := self.affinity.pod_affinity)):
            return []
        terms = affinity.required_during_scheduling_ignored_during_execution
        keys = {
            key for one in terms if one.label_selector for key in one.label_selector.match_labels
        }
        return [claim for claim in self.claims() if volume_label(claim) in keys]

    def pod_set(self, where: str = "spec", made: Mapping[str, str] | None = None) -> PodSet:
        requests, devices = self.requests(where), self._devices(where)
        several = tuple(sorted({name for name, count in devices if count > 1}))
        models = (self.node_selector[key] for key in MODEL_LABELS if key in self.node_selector)
        by_class = (
            ClaimUse(requests=((DeviceRequest(name.removeprefix(CLASS_RESOURCE), count),),))
            for name, count in requests.items()
            if name.startswith(CLASS_RESOURCE)
        )
        access = constraints.Access.ONE_NODE
        volumes = tuple(constraints.Volume(name, access=access) for name in self.followed_claims())
        return PodSet(
            requests=requests,
            placement=replace(self.placement(), several=several, volumes=volumes),
            priority=self.priority,
            priority_class=self.priority_class_name,
            preempts=self.preemption_policy != "Never",
            limits=self.limits(where),
            claims=self.claims(),
            device_claims=(*self.device_claims(made), *by_class),
            claimable=self._is_claimable(devices),
            selected_model=text(next(models, "")),
        )


def volume_label(claim: str) -> str:
    """Return the label of the pods that mount this claim, whose name may be too long for one."""
    return VOLUME_LABELS + sha256(claim.encode()).hexdigest()[:16]


def _pod_level(found: Resources) -> dict[str, int]:
    return {r: n for r, n in found.items() if r in (CPU, MEMORY) or r.startswith("hugepages-")}


@lru_cache(maxsize=1024)
def _shared_requests(encoded: bytes) -> Resources:
    """Return one shared sum, since thousands of pods ask for the same few things."""
    return msgspec.json.decode(encoded, type=_Amounts).requests("spec")
