"""How a node shares its GPUs among containers, as its labels tell."""

from collections.abc import Mapping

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
