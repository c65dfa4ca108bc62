"""A stand-in for OpenShift's machine API: pools whose made-up machines boot in seconds."""

from gpu_spawner.demo.machines.controller import MachineController
from gpu_spawner.demo.machines.objects import CRDS, path, pool_manifest

__all__ = ["CRDS", "MachineController", "path", "pool_manifest"]
