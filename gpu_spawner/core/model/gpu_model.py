"""The kinds of GPU that a cluster has, as a person would choose among them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gpu_spawner.core.model import sharing
from gpu_spawner.core.model.device import MEMORY_LABEL, MODEL_LABEL

NVIDIA = sharing.NVIDIA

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
    shared, parts = sharing.is_shared(labels, resource), sharing.memory_parts(labels, resource)
    keys = (_GKE_PARTITION, sharing.GKE_STRATEGY) if resource == NVIDIA else ()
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
    product = sharing.feature(labels, resource, "product").removesuffix("-SHARED")
    return _PROFILE.fullmatch(labels.get(_GKE_PARTITION) or product.partition("-MIG-")[2])


def labels_to_avoid(model: GpuModel, others: Iterable[GpuModel]) -> list[str]:
    """Those that mark nodes where a card of the same name is shared or cut up, and this is not."""
    marks = {key for other in others if other.name == model.name for key, _ in other.variant}
    return sorted(marks.difference(key for key, _ in model.variant))
