"""The annotations that say whose work a request is."""

from gpu_spawner.formats.kind import Meta

USER = "gpu-spawner/user"
HUB_USER = "hub.jupyter.org/username"  # KubeSpawner's, which a hub has always written


def user_named_in(meta: Meta) -> str:
    return meta.annotation(USER).strip() or meta.annotation(HUB_USER)
