"""DeviceClasses."""

import msgspec

from gpu_spawner.core.model.device import DeviceClass
from gpu_spawner.formats.k8s.device_selector import DeviceSelector, read_filter
from gpu_spawner.formats.kind import Fields, Kind, Object, Resource

API = "resource.k8s.io/v1"


class _Spec(Fields):
    selectors: list[DeviceSelector] = []
    extended_resource_name: str = ""


class _DeviceClass(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)


def _read(found: _DeviceClass) -> DeviceClass:
    spec = found.spec
    return DeviceClass(
        found.metadata.name, read_filter(spec.selectors), spec.extended_resource_name
    )


DEVICE_CLASSES = Kind(
    Resource(API, "DeviceClass", "deviceclasses", namespaced=False), _DeviceClass, _read
)
