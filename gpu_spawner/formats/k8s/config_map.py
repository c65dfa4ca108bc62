"""ConfigMaps and Secrets. What one of ours holds is read by the module that it is for."""

from typing import Any

from gpu_spawner.formats.kind import Object, Resource

CONFIG_MAPS = Resource("v1", "ConfigMap")
SECRETS = Resource("v1", "Secret")


class ConfigMap(Object):
    data: dict[str, Any] = {}
