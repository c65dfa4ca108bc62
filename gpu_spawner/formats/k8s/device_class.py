"""DRA DeviceClasses, as the resource name that each supplies without a node advertising it."""

import msgspec

from gpu_spawner.formats.kind import Fields, Kind, Object, Resource


class _Spec(Fields):
    extended_resource_name: str = ""


class _DeviceClass(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def _read(found: _DeviceClass) -> str | None:
    return found.spec.extended_resource_name or None


DEVICE_CLASSES = Kind(
    Resource("resource.k8s.io/v1", "DeviceClass", "deviceclasses", namespaced=False),
    _DeviceClass,
    _read,
)
