"""GPU models, the models that would do for a request, and how to read both from a node's labels."""

import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

from gpu_spawner.core.model.dra import MEMORY_LABEL, MODEL_LABEL
from gpu_spawner.core.model.resources import Resources, is_extended

NVIDIA = "nvidia.com/gpu"
_GKE_STRATEGY = "cloud.google.com/gke-gpu-sharing-strategy"
_GKE_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"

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

# More than any machine has, and few enough to list.
MOST_GPUS = 1024

# What "autodetect" offers when there may be nodes that we cannot see.
LARGEST_USUAL_NODE = 8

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

_GIB = 1024


@dataclass(frozen=True, slots=True, order=True)
class GpuModel:
    """One kind of GPU, as a person would choose among them."""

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
        """The name by which the option `gpu_model` asks for this model."""
        if not self.name:
            return self.resource
        name = "-".join((self.name, *(value for _, value in self.variant)))
        return name if self.resource == NVIDIA else f"{self.resource}:{name}"

    @property
    def names(self) -> set[str]:
        """Its ids in lower case. Another vendor's card may be named without its resource."""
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


@dataclass(frozen=True, slots=True)
class GpuNeed:
    """Which GPUs would do for a request. All its parts must hold, and an empty one allows any."""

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
        """Return whether a GPU that goes by these names, in lower case, would do."""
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


def is_known_gpu(resource: str) -> bool:
    return resource.startswith(_KNOWN_GPUS) and not resource.endswith(_NOT_GPUS)


def vendor_of(name: str) -> str:
    return next((vendor for key, vendor in _VENDORS.items() if key in name), "")


def model_on(labels: Mapping[str, str], resource: str) -> GpuModel:
    """Return the model that a node with these labels supplies as `resource`."""
    label = next((label for label in _MODEL_LABELS if labels.get(label)), "")
    name = labels.get(label, "")
    memory = labels.get(_MODEL_LABELS.get(label) or "nvidia.com/gpu.memory", "")
    size = int(memory) if memory.isdecimal() else _GKE_MEMORY.get(name, 0) * 1024
    if profile := _profile_on(labels, resource):
        size = int(profile[1]) * 1024
    shared, parts = is_shared(labels, resource), _memory_parts(labels, resource)
    keys = (_GKE_PARTITION, _GKE_STRATEGY) if resource == NVIDIA else ()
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
    """Return all that a node's GPUs go by, in lower case. A cloud and a driver each name a card."""
    model = model_on(labels, resource)
    cards = (labels[label] for label in MODEL_LABELS if labels.get(label))
    return model.names.union(*(replace(model, name=card).names for card in cards))


def labels_to_avoid(model: GpuModel, others: Iterable[GpuModel]) -> list[str]:
    """Return the labels of nodes that share or cut up a card of this name, as `model` does not."""
    marks = {key for other in others if other.name == model.name for key, _ in other.variant}
    return sorted(marks.difference(key for key, _ in model.variant))


def is_shared(labels: Mapping[str, str], resource: str) -> bool:
    return (
        resource.endswith(".shared")
        or feature(labels, resource, "product").endswith("-SHARED")
        or feature(labels, resource, "sharing-strategy") not in ("", "none")
        or feature(labels, resource, "replicas") not in ("", "0", "1")
        or (resource == NVIDIA and _GKE_STRATEGY in labels)
    )


def allows_one_share(labels: Mapping[str, str], resource: str) -> bool:
    """Return whether the device plugin is sure to reject a container that asks for several.

    NVIDIA's time slicing and GKE's MPS may do so too, but no label says whether they will.
    """
    return feature(labels, resource, "sharing-strategy") == "mps" or (
        resource == NVIDIA and labels.get(_GKE_STRATEGY) == "time-sharing"
    )


def withdrawn(capacity: Resources, labels: Mapping[str, str]) -> dict[str, int | None]:
    """Return how many of each device a node is expected to report again, or None if unknown.

    While a kubelet registers again, or a device plugin is away for a driver upgrade, the node keeps
    the resource's name with a capacity of 0. It also keeps the name for good after its GPUs are
    partitioned or renamed, so a 0 alone does not mean that they will be back.
    """
    zeroed = [name for name, amount in capacity.items() if not amount and is_extended(name)]
    if not zeroed:
        return {}
    counts = {name: _labelled_count(labels, name) for name in zeroed}
    serving = {_domain(name) for name in capacity.positive() if is_known_gpu(name)}
    labelled = {_domain(name) for name, count in counts.items() if count is not None}
    return {
        name: count
        for name, count in counts.items()
        if _domain(name) not in serving
        and feature(labels, name, "present") != "false"
        and (count or _domain(name) not in labelled)
    }


def feature(labels: Mapping[str, str], resource: str, name: str) -> str:
    """Return what NVIDIA's feature discovery says of a resource, such as its `count`."""
    return labels.get(f"{resource.removesuffix('.shared')}.{name}", "")


def _memory_parts(labels: Mapping[str, str], resource: str) -> int:
    """Return into how many parts a GPU's memory is cut. MPS divides it; time slicing does not."""
    parts = ""
    if feature(labels, resource, "sharing-strategy") == "mps":
        parts = feature(labels, resource, "replicas")
    elif labels.get(_GKE_STRATEGY) == "mps":
        parts = labels.get(_GKE_CLIENTS, "")
    return max(1, int(parts)) if parts.isdecimal() else 1


def _profile_on(labels: Mapping[str, str], resource: str) -> re.Match[str] | None:
    """Match the MIG profile. Strategy `mixed` has it in the resource, `single` in a label."""
    if (resource := resource.removesuffix(".shared")) != NVIDIA:
        return _PROFILE.fullmatch(resource.removeprefix("nvidia.com/mig-"))
    product = feature(labels, resource, "product").removesuffix("-SHARED")
    return _PROFILE.fullmatch(labels.get(_GKE_PARTITION) or product.partition("-MIG-")[2])


def _labelled_count(labels: Mapping[str, str], resource: str) -> int | None:
    """Return the count that the labels give. A card that is cut into MIG slices has 0 replicas."""
    count = feature(labels, resource, "count")
    replicas = feature(labels, resource, "replicas") or "1"
    return int(count) * int(replicas) if count.isdecimal() and replicas.isdecimal() else None


def _domain(resource: str) -> str:
    return resource.partition("/")[0]
