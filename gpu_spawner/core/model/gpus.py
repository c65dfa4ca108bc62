"""How a node shares its GPUs among containers, as its labels tell."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

from gpu_spawner.core.model.dra import MEMORY_LABEL, MODEL_LABEL
from gpu_spawner.core.model.resources import Resources, is_extended

# WAS How a node shares its GPUs among containers, as its labels tell.
NVIDIA = "nvidia.com/gpu"
GKE_STRATEGY = "cloud.google.com/gke-gpu-sharing-strategy"
_GKE_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"


def feature(labels: Mapping[str, str], resource: str, name: str) -> str:
    """What NVIDIA's feature discovery says of a resource, such as its `count` or its `memory`."""
    return labels.get(f"{resource.removesuffix('.shared')}.{name}", "")


def is_shared(labels: Mapping[str, str], resource: str) -> bool:
    return (
        resource.endswith(".shared")
        or feature(labels, resource, "product").endswith("-SHARED")
        or feature(labels, resource, "sharing-strategy") not in ("", "none")
        or feature(labels, resource, "replicas") not in ("", "0", "1")
        or (resource == NVIDIA and GKE_STRATEGY in labels)
    )


def memory_parts(labels: Mapping[str, str], resource: str) -> int:
    """MPS divides a GPU's memory evenly among its shares. Time slicing does not divide it."""
    parts = ""
    if feature(labels, resource, "sharing-strategy") == "mps":
        parts = feature(labels, resource, "replicas")
    elif labels.get(GKE_STRATEGY) == "mps":
        parts = labels.get(_GKE_CLIENTS, "")
    return max(1, int(parts)) if parts.isdecimal() else 1


def allows_one_share(labels: Mapping[str, str], resource: str) -> bool:
    """Whether the device plugin is sure to reject a container that asks for more than one.

    NVIDIA's time slicing and GKE's MPS may do so too, but no label says whether they will.
    """
    return feature(labels, resource, "sharing-strategy") == "mps" or (
        resource == NVIDIA and labels.get(GKE_STRATEGY) == "time-sharing"
    )


_KNOWN_GPUS = (
    "nvidia.com/gpu",
    "nvidia.com/mig-",
    "amd.com/gpu",
    "amd.com/cpx_",
    "amd.com/dpx_",
    "amd.com/qpx_",
    "amd.com/spx_",
    "gpu.intel.com/i915",
    "gpu.intel.com/xe",
    "intel.com/gpu",
    "habana.ai/gaudi",
)


# Device plugins advertise these beside their GPUs, under the same prefixes.
_NOT_GPUS = ("_monitoring", "gpumem", "gpucores", "gpumem-percentage")


def is_known_gpu(resource: str) -> bool:
    return resource.startswith(_KNOWN_GPUS) and not resource.endswith(_NOT_GPUS)


# More than any machine has, and few enough to list.
MOST_GPUS = 1024


# What "autodetect" offers when there may be nodes that we cannot see.
LARGEST_USUAL_NODE = 8


# WAS The kinds of GPU that a cluster has, as a person would choose among them.
# Each label that names a model, with the label beside it that gives its memory in MiB.
_MODEL_LABELS = {
    "nvidia.com/gpu.product": "nvidia.com/gpu.memory",
    "cloud.google.com/gke-accelerator": "",
    "k8s.amazonaws.com/accelerator": "",
    "eks.amazonaws.com/instance-gpu-name": "eks.amazonaws.com/instance-gpu-memory",
    "karpenter.k8s.aws/instance-gpu-name": "karpenter.k8s.aws/instance-gpu-memory",
    "amd.com/gpu.product-name": "",
    MODEL_LABEL: MEMORY_LABEL,
}
MODEL_LABELS = tuple(_MODEL_LABELS)
# MODEL_LABEL is on no real node. We work it out from a DRA driver's devices.
NODE_LABELS = tuple(label for label in MODEL_LABELS if label != MODEL_LABEL)
MEMORY_LABELS = tuple(label for label in _MODEL_LABELS.values() if label not in ("", MEMORY_LABEL))
# GKE's nodes say nothing of memory. These are the GiB that a driver reports for each card.
_GKE_MEMORY = {
    "nvidia-tesla-t4": 15,
    "nvidia-tesla-p100": 16,
    "nvidia-tesla-v100": 16,
    "nvidia-l4": 22,
    "nvidia-tesla-a100": 40,
    "nvidia-a100-80gb": 80,
    "nvidia-h100-80gb": 80,
    "nvidia-h100-mega-80gb": 80,
    "nvidia-h200-141gb": 140,
}
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_PROFILE = re.compile(r"(?:\d+c\.)?\d+g\.(\d+)gb.*")
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "habana": "Habana"}


@dataclass(frozen=True, slots=True, order=True)
class GpuModel:
    resource: str = NVIDIA
    name: str = ""
    label: str = ""  # the node label that has `name` as its value
    shared: bool = False
    memory: int = 0  # MiB, or 0 if the nodes do not say
    slice: str = ""  # its MIG profile, such as 1g.5gb
    own_memory: bool = True  # False where all who share the card use the same memory
    # GKE gives a card the same name whether it is whole, shared or partitioned. These labels of
    # its nodes tell which.
    variant: tuple[tuple[str, str], ...] = ()

    @property
    def id(self) -> str:
        """What the option `gpu_model` calls it."""
        if not self.name:
            return self.resource
        name = "-".join((self.name, *(value for _, value in self.variant)))
        return name if self.resource == NVIDIA else f"{self.resource}:{name}"

    @property
    def names(self) -> set[str]:
        """In lower case. Another vendor's card may be named without its resource."""
        bare = self.name if self.name and not self.resource.startswith("nvidia.com/") else self.id
        return {self.id.lower(), bare.lower()}

    @property
    def whole(self) -> bool:
        """Whether a pod gets a card to itself, and not a share or a slice of one."""
        return not (self.shared or self.slice)

    @property
    def title(self) -> str:
        vendor = vendor_of(self.resource)
        title = re.sub("[-_]", " ", self.name.removesuffix("-SHARED").partition("-MIG-")[0])
        if not title:
            title = f"{vendor} GPU" if vendor else self.resource
        if self.slice:
            title += f" slice {self.slice}"
        return f"{title} (shared)" if self.shared else title


def vendor_of(name: str) -> str:
    return next((vendor for key, vendor in _VENDORS.items() if key in name), "")


def model_on(labels: Mapping[str, str], resource: str) -> GpuModel:
    label = next((label for label in _MODEL_LABELS if labels.get(label)), "")
    name = labels.get(label, "")
    memory = labels.get(_MODEL_LABELS.get(label) or "nvidia.com/gpu.memory", "")
    size = int(memory) if memory.isdecimal() else _GKE_MEMORY.get(name, 0) * 1024
    if profile := _profile_on(labels, resource):
        size = int(profile[1]) * 1024
    shared, parts = is_shared(labels, resource), memory_parts(labels, resource)
    keys = (_GKE_PARTITION, GKE_STRATEGY) if resource == NVIDIA else ()
    return GpuModel(
        resource,
        name,
        label,
        shared,
        memory=size // parts,
        slice=profile[0] if profile else "",
        own_memory=parts > 1 or not shared,
        variant=tuple((key, labels[key]) for key in keys if labels.get(key)),
    )


def names_on(labels: Mapping[str, str], resource: str) -> set[str]:
    """All that a node's GPUs go by, in lower case. A cloud and a driver each name a card."""
    model = model_on(labels, resource)
    cards = (labels[label] for label in MODEL_LABELS if labels.get(label))
    return model.names.union(*(replace(model, name=card).names for card in cards))


def _profile_on(labels: Mapping[str, str], resource: str) -> re.Match[str] | None:
    """NVIDIA's strategy `mixed` names it in the resource, `single` in the product's label."""
    if (resource := resource.removesuffix(".shared")) != NVIDIA:
        return _PROFILE.fullmatch(resource.removeprefix("nvidia.com/mig-"))
    product = feature(labels, resource, "product").removesuffix("-SHARED")
    return _PROFILE.fullmatch(labels.get(_GKE_PARTITION) or product.partition("-MIG-")[2])


def labels_to_avoid(model: GpuModel, others: Iterable[GpuModel]) -> list[str]:
    """Those that mark nodes where a card of the same name is shared or cut up, and this is not."""
    marks = {key for other in others if other.name == model.name for key, _ in other.variant}
    return sorted(marks.difference(key for key, _ in model.variant))


# WAS Which GPUs would do for a request.
_GIB = 1024


@dataclass(frozen=True, slots=True)
class GpuNeed:
    """All of its parts must hold. One that is left empty allows any GPU."""

    models: tuple[str, ...] = ()  # any of these, by id
    memory: int = 0  # the least MiB of each GPU
    # A request is held to these two when it is admitted, so that it uses the quota it is charged.
    only: str = ""
    never: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.models or self.memory or self.only or self.never)

    def met_by(self, model: GpuModel) -> bool:
        return self._has_memory(model) and self.allows(model.names)

    def met_on(self, labels: Mapping[str, str], resource: str) -> bool:
        has_memory = self._has_memory(model_on(labels, resource))
        return has_memory and self.allows(names_on(labels, resource))

    def allows(self, names: Set[str]) -> bool:
        """Whether a GPU that goes by these names, in lower case, is of a model that would do."""
        return (
            (not self.models or any(model.lower() in names for model in self.models))
            and (not self.only or self.only.lower() in names)
            and not any(model.lower() in names for model in self.never)
        )

    def _has_memory(self, model: GpuModel) -> bool:
        # A driver keeps some memory for itself, so a card that is sold as 40 GB shows 40,536 MiB.
        nominal = max(model.memory, round(model.memory / _GIB) * _GIB)
        return not self.memory or (model.own_memory and nominal >= self.memory)


ANY_GPU = GpuNeed()


# WAS The devices that a node has stopped reporting, and is expected to report again.
# WAS While a kubelet registers again, or a device plugin is away for a driver upgrade, the node keeps
# WAS the resource's name with a capacity of 0. It also keeps the name for good after its GPUs are
# WAS partitioned or renamed, so a 0 alone does not mean that they will be back.
def withdrawn(capacity: Resources, labels: Mapping[str, str]) -> dict[str, int | None]:
    """How many of each are expected back. None where the labels do not say."""
    zeroed = [name for name, amount in capacity.items() if not amount and is_extended(name)]
    if not zeroed:
        return {}
    counts = {name: _labelled_count(labels, name) for name in zeroed}
    serving = {_vendor(name) for name in capacity.positive() if is_known_gpu(name)}
    labelled = {_vendor(name) for name, count in counts.items() if count is not None}
    return {
        name: count
        for name, count in counts.items()
        if _vendor(name) not in serving
        and feature(labels, name, "present") != "false"
        and (count or _vendor(name) not in labelled)
    }


def _labelled_count(labels: Mapping[str, str], resource: str) -> int | None:
    """A card that is cut into MIG slices is labelled with 0 replicas."""
    count = feature(labels, resource, "count")
    replicas = feature(labels, resource, "replicas") or "1"
    return int(count) * int(replicas) if count.isdecimal() and replicas.isdecimal() else None


def _vendor(resource: str) -> str:
    return resource.partition("/")[0]
