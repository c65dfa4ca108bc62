"""An AppWrapper's spec: its objects, their pods and its demand, and what makes it invalid."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from gpu_spawner.core.model.dra import Claim
from gpu_spawner.core.model.resources import POD_SLOT, PODS, Resources, format_amount, is_extended
from gpu_spawner.core.model.workload import Item, PodSet, Workload, demand_of
from gpu_spawner.core.scheduling.state.dra import with_own_claims
from gpu_spawner.formats.appwrapper import pod_counts, pod_templates
from gpu_spawner.formats.appwrapper.pod_counts import Autoscaler, Count
from gpu_spawner.formats.appwrapper.pod_templates import Part
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.k8s.dra_claims import CLAIM_TEMPLATES, RESOURCE_CLAIMS
from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import (
    MAX_CONTAINERS,
    MAX_REPLICAS,
    MIN_INT,
    Fields,
    FormatError,
    Json,
    Kind,
    Object,
    bounded,
    clamped,
    convert,
    replicas,
    without_blanks,
)

MAX_ITEMS = 100
MAX_POD_SETS = 100
MAX_VALUES = 50_000
_MAX_NAME = 63  # it is the value of a label on every pod
_ACCOUNT_FIELDS = ("serviceAccountName", "serviceAccount")
# A Secret is named by a field `secretName`, or by the `name` under one of these.
_SECRET_PARENTS = ("secret", "secretRef", "secretKeyRef", "nodePublishSecretRef")


class _PodResources(Requirements):
    replicas: int = 1


class _Item(Fields):
    generictemplate: Json = {}
    custompodresources: list[_PodResources] = []
    completionstatus: str = ""


class _Items(Fields):
    items: list[_Item] = msgspec.field(default=[], name="GenericItems")
    legacy: list[Any] = msgspec.field(default=[], name="Items")


class _Requeuing(Fields):
    time_in_seconds: int = 300
    max_time_in_seconds: int = 0
    growth_type: str = "exponential"
    max_num_requeuings: int = 0

    def allowance(self, requeues: int) -> int:
        """Return how long `minAvailable` pods may take to start, after this many attempts."""
        growth = {"exponential": 1 << min(requeues, 20), "linear": requeues + 1}
        allowed = self.time_in_seconds * growth.get(self.growth_type, 1)
        return clamped(min(allowed, self.max_time_in_seconds or allowed))


class _Duration(Fields):
    limit: int = 0


class _Scheduling(Fields):
    min_available: int = 0
    requeuing: _Requeuing = msgspec.field(default_factory=_Requeuing)
    dispatch_duration: _Duration = msgspec.field(default_factory=_Duration)


class WrapperSpec(Fields):
    priority: int = 0
    resources: _Items = msgspec.field(default_factory=_Items)
    scheduling_spec: _Scheduling = msgspec.field(default_factory=_Scheduling)


def read_spec(spec: Json) -> WrapperSpec:
    """Return the typed spec. Its size is checked first, as this runs on every event loop."""
    values, unopened = 0, list[Any]([spec])
    while unopened:
        if isinstance(node := unopened.pop(), dict | list):
            values += len(node)
            if values > MAX_VALUES:
                raise FormatError(
                    f"spec has more than {MAX_VALUES:,} values. Split it into several wrappers."
                )
            unopened += node.values() if isinstance(node, dict) else node
    return convert(spec, WrapperSpec, "spec")


def as_specified(workload: Workload, spec: WrapperSpec, status: Status) -> Workload:
    """Return the workload with the request in its spec, or raise FormatError."""
    if len(workload.name) > _MAX_NAME:
        raise FormatError(f"metadata.name is too long. Use at most {_MAX_NAME} characters.")
    if spec.resources.legacy:
        raise FormatError("spec.resources.Items is not supported. Use GenericItems.")
    if not 0 < len(spec.resources.items) <= MAX_ITEMS:
        raise FormatError(f"spec.resources.GenericItems must list 1 to {MAX_ITEMS} objects.")
    # Work that an earlier release or MCAD admitted may be past a limit, and must still be read.
    waiting = workload.phase.in_line
    if waiting:
        _check_numbers(spec)
    _check_pod_set_count(sum(len(entry.custompodresources) for entry in spec.resources.items))
    items: list[Item] = []
    pod_sets: list[PodSet] = []
    demand = Resources()
    # InstaScale's label: an instance type for each set of pods, by item and then by entry.
    ordered = workload.submitter.labels.get("orderedinstance", "").split("_")
    manifests = [
        Part(
            without_blanks(entry.generictemplate),
            f"spec.resources.GenericItems[{index}].generictemplate",
        )
        for index, entry in enumerate(spec.resources.items)
    ]
    autoscalers = pod_counts.autoscalers_among(manifests) if waiting else []
    for index, (entry, manifest) in enumerate(zip(spec.resources.items, manifests, strict=True)):
        where = f"spec.resources.GenericItems[{index}]"
        item = _item(entry, manifest.path)
        if any(item.key == other.key for other in items):
            raise FormatError(f"{where}: {item.key} is listed twice. Rename one.")
        pods, needs, exact = _pods(entry, manifest, autoscalers, waiting)
        items.append(replace(item, largest=needs) if exact and (waiting or status.terms) else item)
        for position, pod_set in enumerate(pods, index):
            instance_type = "".join(ordered[position : position + 1])
            pod_sets.append(replace(pod_set, item=item.key, instance_type=instance_type))
        demand += needs
        _check_pod_set_count(len(pod_sets))
    _check_pod_total(pod_sets)
    scheduling = spec.scheduling_spec
    workload = workload.with_request(
        items=tuple(items),
        pod_sets=tuple(pod_sets),
        # Editing the spec of admitted work changes nothing that runs, so it changes no charge.
        demand=workload.request.demand or demand.positive(),
        priority=workload.request.priority
        if status.admittedat
        else clamped(spec.priority, MIN_INT),
        time_limit=clamped(scheduling.dispatch_duration.limit) or None,
        min_available=clamped(scheduling.min_available),
        start_within=scheduling.requeuing.allowance(status.requeues),
    )
    return with_own_claims(workload, _claims(spec, RESOURCE_CLAIMS), _claims(spec, CLAIM_TEMPLATES))


def _claims(spec: WrapperSpec, kind: Kind[Claim]) -> dict[str, Claim]:
    found = {}
    for index, entry in enumerate(spec.resources.items):
        manifest, resource = entry.generictemplate, kind.resource
        if (manifest["apiVersion"], manifest["kind"]) == (resource.api_version, resource.kind):
            try:
                claim = kind.from_json(manifest)
            except FormatError as error:
                where = f"spec.resources.GenericItems[{index}].generictemplate"
                raise FormatError(f"{where}.{error}") from None
            found[claim.name] = claim
    return found


def _check_numbers(spec: WrapperSpec) -> None:
    scheduling, where = spec.scheduling_spec, "spec.schedulingSpec"
    requeuing = scheduling.requeuing
    bounded(spec.priority, "spec.priority", MIN_INT)
    bounded(scheduling.dispatch_duration.limit, f"{where}.dispatchDuration.limit")
    bounded(requeuing.time_in_seconds, f"{where}.requeuing.timeInSeconds")
    bounded(requeuing.max_time_in_seconds, f"{where}.requeuing.maxTimeInSeconds")
    # For these two, a negative number means the same as zero.
    bounded(requeuing.max_num_requeuings, f"{where}.requeuing.maxNumRequeuings", MIN_INT)
    bounded(scheduling.min_available, f"{where}.minAvailable", MIN_INT)


def _check_pod_set_count(pod_sets: int) -> None:
    """Refuse too many, since each pass tries to place them all and everybody waits for it."""
    if pod_sets > MAX_POD_SETS:
        raise FormatError(
            "spec.resources.GenericItems has too many pod templates or custompodresources "
            f"entries. Use at most {MAX_POD_SETS}, with replicas for the rest."
        )


def _check_pod_total(pod_sets: list[PodSet]) -> None:
    if (pods := sum(pod_set.count for pod_set in pod_sets)) > MAX_REPLICAS:
        raise FormatError(
            f"spec.resources.GenericItems has {pods:,} pods in all. Use at most "
            f"{MAX_REPLICAS:,}, or split it into several wrappers."
        )


def _check_init_containers(manifest: Part) -> None:
    for template, _ in pod_templates.find(manifest):
        spec = template / "spec"
        if len(spec.get("initContainers", list[Any]())) > MAX_CONTAINERS:
            raise FormatError(
                f"{spec.path}.initContainers is too long. Use at most {MAX_CONTAINERS}."
            )


class _Manifest(Object, kw_only=True):
    api_version: str
    kind: str
    spec: Json = {}


def _item(entry: _Item, where: str) -> Item:
    manifest = convert(entry.generictemplate, _Manifest, where)
    if not manifest.metadata.name:
        raise FormatError(f"{where}.metadata.name is missing. Name the object.")
    is_dask_job = pod_templates.group_kind(entry.generictemplate) == pod_counts.DASK_JOB
    written = entry.completionstatus or ("complete" if is_dask_job else "")
    conditions = (word.strip().lower() for word in written.split(","))
    return Item(
        api_version=manifest.api_version,
        kind=manifest.kind,
        name=manifest.metadata.name,
        namespace=manifest.metadata.namespace,
        done_when=tuple(filter(None, conditions)),
        cleans_up="ttlSecondsAfterFinished" in manifest.spec,
        fault=_bad_limit(Part(without_blanks(entry.generictemplate), where)),
        credentials=tuple(dict(_credentials(entry.generictemplate)).items()),
    )


def _pods(
    entry: _Item, manifest: Part, autoscalers: Sequence[Autoscaler], waiting: bool
) -> tuple[list[PodSet], Resources, bool]:
    """Return an item's first pods, its largest demand, and whether its kind's rules gave those.

    The demand is the larger of what it declares and what its own fields show.
    """
    declared, where = [], manifest.path.removesuffix(".generictemplate")
    for index, pods in enumerate(entry.custompodresources):
        path = f"{where}.custompodresources[{index}]"
        # MCAD reads a zero request as "use the limit".
        requests = {**pods.limited(path).positive(), **pods.requested(path).positive()}
        count = replicas(pods.replicas, f"{path}.replicas")
        declared.append(PodSet(Resources({**requests, **POD_SLOT}), count, takes_affinity=False))
    try:
        counted = pod_counts.count_of(manifest, autoscalers)
        _check_init_containers(manifest)
    except FormatError:
        if waiting:
            raise
        counted = Count(pod_counts.guess(manifest))
    stated = demand_of(declared)
    for why in counted.uncounted if waiting else ():
        if not why.is_declared_in(stated):
            raise FormatError(why.fault(where))
    shown = [
        replace(pods.first, growth=pods.most - pods.first.count)
        if pods.first.device_claims
        else pods.first
        for pods in counted.pods
    ]
    if len(shown) == 1 and stated[PODS] >= shown[0].count > 0:
        one = shown[0]
        shown = [
            replace(one, requests=one.requests.at_least(pods.requests), count=pods.count, growth=0)
            for pods in declared
        ]
        shown[0] = replace(shown[0], growth=max(0, one.count + one.growth - stated[PODS]))
    return shown or declared, counted.largest.at_least(stated), counted.exact


def _bad_limit(manifest: Part) -> str:
    """Return why the API server would reject its pods' requests and limits, or an empty string."""
    try:
        for template, _ in pod_templates.find(manifest):
            for key in ("initContainers", "containers"):
                for container in (template / "spec").each(key):
                    _check_limits(container / "resources")
    except FormatError as error:
        return str(error)
    return ""


def _check_limits(resources: Part) -> None:
    where = resources.path
    found = convert(resources.fields, Requirements, where)
    limits = found.limited(where)
    for name, request in found.requested(where).items():
        exact, limit = _cannot_overcommit(name), limits.get(name)
        asked = format_amount(name, request)
        if limit is None and exact:
            raise FormatError(
                f"{where}.limits has no {name}, though {asked} is requested. Kubernetes needs a "
                f"limit for it. Write {name}: {asked} there."
            )
        if limit is not None and (request > limit or (exact and request < limit)):
            fix = "Make them equal" if exact else "Lower the request, or raise the limit"
            raise FormatError(
                f"{where}.requests has {asked} {name}, but the limit is "
                f"{format_amount(name, limit)}, which Kubernetes rejects. {fix}."
            )


def _cannot_overcommit(name: str) -> bool:
    return name.startswith("hugepages-") or (is_extended(name) and "kubernetes.io/" not in name)


def _credentials(manifest: Json) -> Iterator[tuple[str, str]]:
    """Yield each service account and Secret that its pods would hold, and the field that names it.

    Each is written as "Kind/name". Image pull Secrets are left out, as they never reach a pod.
    """
    for part, _ in Part(manifest).walk():
        fields = part.fields
        if "containers" in fields:
            field = next(filter(fields.get, _ACCOUNT_FIELDS), _ACCOUNT_FIELDS[0])
            name = fields.get(field) or "default"
            # Every pod has an account. KubeSpawner leaves it at `default` and turns its token off.
            if name != "default" or _has_token(fields):
                yield f"ServiceAccount/{name}", f"{part.path}.{field}"
        is_reference = part.path.endswith(_SECRET_PARENTS)
        for key in ("secretName", "name") if is_reference else ("secretName",):
            if key in fields and not isinstance(fields[key], dict | list):
                yield f"Secret/{fields[key]}", f"{part.path}.{key}"


def _has_token(spec: Json) -> bool:
    volumes = Part({"volumes": spec.get("volumes")}).walk()
    projected = any("serviceAccountToken" in part.fields for part, _ in volumes)
    return projected or spec.get("automountServiceAccountToken") is not False
