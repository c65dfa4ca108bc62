"""The fields of an object that speak of GPUs or replicas, and that its count of pods left out.

Nothing says what the fields of an unknown kind mean, so this goes by their names.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.model.resources import PODS, Resources, is_extended
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.formats.appwrapper.pod_templates import Part, group_kind, has_devices, is_template
from gpu_spawner.formats.kind import FormatError

_is_gpu = Settings().is_gpu
# These kinds choose their own number of pods, unless a field gives the most.
_SELF_SIZED = {
    ("apps", "DaemonSet"),
    ("flink.apache.org", "FlinkDeployment"),
    ("keda.sh", "ScaledJob"),
    ("serving.knative.dev", "Service"),
}
_COUNTED_IN_A_TEMPLATE = ("containers", "initContainers", "overhead", "resourceClaims")

# These patterns match a field's name as lower-case words: maxReplicas is "max replicas".
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+s?(?![a-z])")
_ASKS_FOR_NOTHING = re.compile(
    r"\b(labels|selector|expressions|affinity|taints|tolerations|volumes|min resources)$|^status$"
)
_CLAIM = re.compile(r"^resource claim|\bdevice class( name)?$")
_GPUS = re.compile(r"\bgpus?( (amount|count|fraction|limit|num|number|quantity|request|per .*))?$")
_REPLICAS = re.compile(r"\breplica(s| count)\b")
# These could be a number of anything, so they matter only in an object that has devices.
_PODS = re.compile(
    r"\b(executors|hosts|instances|nodes|parallelism|pods|scale|workers)$"
    r"|\b(executor|host|instance|node|pod|trial|worker) (count|num)$"
    r"|\b(cluster|group|pool|world) size$|^(count|size|min|max|minimum|maximum)$"
)
# A resource's name as a whole value, or with an amount in a patch or a manifest that is text.
_RESOURCE_IN_TEXT = re.compile(
    r"""^[\w.-]++/[\w.-]++$|(?<![\w.-])[\w.-]++/[\w.-]++(?=[\\"' ]*+[:=][\\"' ]*+[1-9{$])"""
)


# As the resource of `Uncounted`: GPUs that an object asks for with no resource name.
SOME_GPUS = "GPUs"


class Uncounted(FormatError):
    """Why an object's own fields do not say how much of `resource` it will take."""

    def __init__(self, problem: str, fix: str = "", resource: str = PODS) -> None:
        super().__init__(problem)
        self.fix, self.resource = fix, resource

    def is_declared_in(self, stated: Resources) -> bool:
        if self.resource == SOME_GPUS:
            return any(is_extended(name) and amount for name, amount in stated.items())
        return bool(stated[self.resource])

    def fault(self, item: str) -> str:
        """Return the message for a wrapper's item that has not declared that resource."""
        declare = f"{self.fix}, or declare" if self.fix else "Declare"
        pods = "its pods" if self.resource == PODS else f"its pods and their {self.resource}"
        return f"{self}. {declare} {pods} in {item}.custompodresources."


def device_of(pods: PodSet) -> str:
    """Return the resource that a declaration of such pods must have."""
    return max(filter(is_extended, pods.requests), key=_is_gpu, default=PODS)


@dataclass(frozen=True, slots=True)
class _Field:
    parent: str  # the path of the map that has it
    path: str
    key: str  # empty for an entry of a list
    words: str
    value: Any

    @property
    def number(self) -> float | None:
        try:
            return float(self.value)
        except OverflowError:
            return math.inf
        except (TypeError, ValueError):
            return None


def _fields(node: Any, path: str, skip: Sequence[str] = ()) -> Iterator[_Field]:
    """Yield each field that could ask for something, apart from what a pod template asks for."""
    if isinstance(node, list):
        for index, entry in enumerate(node):
            yield _Field(path, f"{path}[{index}]", "", "", entry)
            yield from _fields(entry, f"{path}[{index}]")
    elif isinstance(node, dict):
        for key, value in node.items():
            words = " ".join(_WORD.findall(key[-64:].rpartition("/")[2])).lower()
            if value and value != "0" and key not in skip and not _ASKS_FOR_NOTHING.search(words):
                yield _Field(path, f"{path}.{key}", key, words, value)
                counted = _COUNTED_IN_A_TEMPLATE if key == "spec" and is_template(node) else ()
                yield from _fields(value, f"{path}.{key}", counted)


def in_known_kind(manifest: Part) -> Iterator[Uncounted]:
    """Yield the devices that a kind whose pods we count asks for in some other place."""
    for field in _fields(manifest.fields, manifest.path):
        # A TrainJob's nodes have no template, and are counted from these.
        if not field.parent.endswith((".resourcesPerNode.limits", ".resourcesPerNode.requests")):
            yield from _requested(field)


def in_unknown_kind(manifest: Part, counted: Mapping[str, Sequence[PodSet]]) -> Iterator[Uncounted]:
    """Yield what its pod templates leave out. `counted` has them by the map that holds each."""
    with_devices = [pods for held in counted.values() for pods in held if has_devices(pods)]
    device = device_of(with_devices[0]) if with_devices else PODS
    has_maximum = False
    for field in _fields(manifest.fields, manifest.path):
        beside = counted.get(field.parent, ())
        yield from _requested(field)
        yield from _gpus_named(field, beside)
        if count := _pod_count(field, bool(with_devices)):
            has_maximum |= "max" in field.words
            # A `size` beside a template may well multiply its `replicas`.
            same = beside if _REPLICAS.search(field.words) or field.key == "parallelism" else ()
            if count > max((pods.count for pods in same), default=min(1, len(counted))):
                problem = f"{field.path} may be a number of pods, which we cannot count there"
                yield Uncounted(problem, resource=device)
    if with_devices and not has_maximum and group_kind(manifest.fields) in _SELF_SIZED:
        problem = f"{manifest.path}.spec does not say how many pods with devices it will run"
        yield Uncounted(problem, resource=device)


def _requested(field: _Field) -> Iterator[Uncounted]:
    """Yield the device or the DRA claim that a field asks for in Kubernetes' own terms."""
    if is_extended(field.key) and field.parent.endswith((".limits", ".requests")):
        yield _outside(field, field.key)
    elif _CLAIM.search(field.words) or field.path.endswith(("resources.claims", "PerNode.claims")):
        yield Uncounted(f"{field.path} claims devices outside any pod template")


def _gpus_named(field: _Field, beside: Sequence[PodSet]) -> Iterator[Uncounted]:
    """Yield the GPUs that a field asks for in its operator's own terms."""
    is_annotation = field.parent.lower().endswith("annotations")
    text = field.value if isinstance(field.value, str) else ""
    if _is_gpu(field.key):
        if not is_annotation:
            yield _outside(field, field.key)
    elif _GPUS.search(field.words):
        asked = (field.key.lower() in ("gpu", "gpus")) if field.number is None else field.number
        if asked > max((pods.requests.size()[0] for pods in beside), default=0):
            yield _outside(field)
    elif not is_annotation and any(map(_is_gpu, _RESOURCE_IN_TEXT.findall(text))):
        yield _outside(field)


def _outside(field: _Field, resource: str = SOME_GPUS) -> Uncounted:
    problem = f"{field.path} asks for GPUs outside any pod template"
    return Uncounted(problem, "Move them there", resource)


def _pod_count(field: _Field, with_devices: bool) -> float:
    """Return the number of pods that a field seems to give, or 0."""
    if isinstance(field.value, bool):
        return 0
    if _REPLICAS.search(field.words):
        # Text, such as "auto" or a template's variable, could stand for any number.
        return field.number or (math.inf if isinstance(field.value, str) else 0)
    return (field.number or 0) if with_devices and _PODS.search(field.words) else 0
