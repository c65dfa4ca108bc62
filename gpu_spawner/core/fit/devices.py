"""The taints that GPU nodes have, and what lets a pod past them."""

from gpu_spawner.core.model.constraints import Toleration
from gpu_spawner.core.model.gpu_model import NVIDIA
from gpu_spawner.core.model.settings import Settings


def tolerations_for(settings: Settings, resource: str, model: str = "") -> list[Toleration]:
    """What lets a pod onto the nodes with this GPU. With no model named, onto any of them."""
    keys = [resource, NVIDIA] if resource.startswith("nvidia.com/") else [resource]
    found = [Toleration(key, "Exists", effect="NoSchedule") for key in keys]
    for name, tolerations in settings.tolerations.items():
        if name in ("*", model, resource) or not (model or "/" in name):
            found += tolerations
    return list(dict.fromkeys(found))
