"""Stand-ins for OpenShift's machine API and a cloud's autoscaler, whose machines are made up."""

from gpu_spawner.demo.machines.controller import MachineController
from gpu_spawner.demo.machines.objects import CRDS, path, pool_manifest

__all__ = ["CRDS", "MachineController", "path", "pool_manifest"]
