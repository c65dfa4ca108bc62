"""The kinds of GPU that a cluster has, as a person would choose among them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_spawner.core.model.constraints import Toleration
from gpu_spawner.core.model.settings import Settings

NVIDIA = "nvidia.com/gpu"

# Each label that names a model, with the label beside it that gives its memory in MiB.
_MODEL_LABELS = {
    "nvidia.com/gpu.product": "nvidia.com/gpu.memory",
    "cloud.google.com/gke-accelerator": "",
    "k8s.amazonaws.com/accelerator": "",
    "eks.amazonaws.com/instance-gpu-name": "eks.amazonaws.com/instance-gpu-memory",
    "karpenter.k8s.aws/instance-gpu-name": "karpenter.k8s.aws/instance-gpu-memory",
    "amd.com/gpu.product-name": "",
}
MODEL_LABELS = tuple(_MODEL_LABELS)
_SLICE = re.compile(r"nvidia\.com/mig-(\d+g\.(\d+)gb.*)")
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "habana": "Habana"}


@dataclass(frozen=True, slots=True, order=True)
class GpuModel:
    resource: str = NVIDIA
    name: str = ""
    label: str = ""  # the node label that has `name` as its value
    shared: bool = False
    memory: int = 0  # MiB, or 0 if the nodes do not say

    @property
    def id(self) -> str:
        """What the option `gpu_model` calls it."""
        if self.resource == NVIDIA and self.name:
            return self.name
        return f"{self.resource}:{self.name}" if self.name else self.resource

    @property
    def whole(self) -> bool:
        """Whether a pod gets a card to itself, and not a share or a slice of one."""
        return not (self.shared or _SLICE.match(self.resource))

    @property
    def title(self) -> str:
        vendor = next((name for key, name in _VENDORS.items() if key in self.resource), "")
        title = re.sub("[-_]", " ", self.name.removesuffix("-SHARED"))
        if not title:
            title = f"{vendor} GPU" if vendor else self.resource
        if slice_ := _SLICE.match(self.resource):
            title += f" slice {slice_[1].removesuffix('.shared')}"
        return f"{title} (shared)" if self.shared else title


def model_on(labels: Mapping[str, str], resource: str) -> GpuModel:
    label = next((label for label in _MODEL_LABELS if labels.get(label)), "")
    name = labels.get(label, "")
    memory = labels.get(_MODEL_LABELS.get(label) or "nvidia.com/gpu.memory", "")
    if slice_ := _SLICE.match(resource):
        memory = str(int(slice_[2]) * 1024)
    shared = resource.endswith(".shared") or (
        resource == NVIDIA
        and (
            name.endswith("-SHARED")
            or labels.get("nvidia.com/gpu.sharing-strategy", "none") != "none"
            or labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
            or "cloud.google.com/gke-gpu-sharing-strategy" in labels
        )
    )
    return GpuModel(resource, name, label, shared, int(memory) if memory.isdecimal() else 0)


def tolerations_for(settings: Settings, resource: str, model: str = "") -> list[Toleration]:
    """What lets a pod onto the nodes with this GPU. With no model named, onto any of them."""
    keys = [resource, NVIDIA] if resource.startswith("nvidia.com/") else [resource]
    found = [Toleration(key, "Exists", effect="NoSchedule") for key in keys]
    for name, tolerations in settings.tolerations.items():
        if name in ("*", model, resource) or not (model or "/" in name):
            found += tolerations
    return list(dict.fromkeys(found))
