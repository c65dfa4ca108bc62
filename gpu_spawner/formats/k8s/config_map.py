"""ConfigMaps, as far as every use of one agrees."""

from typing import Any

from gpu_spawner.formats.kind import Object, Resource

CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps")


class ConfigMap(Object):
    data: dict[str, Any] = {}


# WAS Secrets.
SECRETS = Resource("v1", "Secret", "secrets")
