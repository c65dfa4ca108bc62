"""What NVIDIA's DRA driver would publish for made-up GPUs."""

from gpu_spawner.formats.k8s.device_class import API
from gpu_spawner.formats.kind import Json

DRIVER = "gpu.nvidia.com"
_WHOLE_GPUS = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
DEVICE_CLASS: Json = {
    "apiVersion": API,
    "kind": "DeviceClass",
    "metadata": {"name": DRIVER},
    "spec": {"selectors": [{"cel": {"expression": _WHOLE_GPUS}}]},
}


def slice_manifest(
    node: str, gpus: int, product: str = "NVIDIA L4", memory: str = "24Gi", generation: int = 1
) -> Json:
    device = {
        "attributes": {"type": {"string": "gpu"}, "productName": {"string": product}},
        "capacity": {"memory": {"value": memory}},
    }
    return {
        "apiVersion": API,
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-{DRIVER}-{generation}"},
        "spec": {
            "driver": DRIVER,
            "nodeName": node,
            "pool": {"name": node, "generation": generation, "resourceSliceCount": 1},
            "devices": [{"name": f"gpu-{index}", **device} for index in range(gpus)],
        },
    }
