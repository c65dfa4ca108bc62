"""Writing into a GPU pod what was decided about its nodes when its workload was admitted."""

from gpu_spawner.core.scheduling.model_quota import group_of
from gpu_spawner.formats.appwrapper import templates
from gpu_spawner.formats.appwrapper.part import Part
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.terms import read_selector
from gpu_spawner.formats.k8s.gpu_pod import require
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.k8s.steering import prefer
from gpu_spawner.formats.kind import Json, convert


def place(spec: Json, status: Status) -> None:
    if pin := status.pins and status.pins.get(group_of(convert(spec, PodSpec).pod_set())):
        require(spec, read_selector(pin))
    for fence in filter(None, (status.fence, status.gpufence)):
        require(spec, read_selector(fence))
    prefer(spec, status.nodes)


def fence_off(manifest: Json, status: Status) -> None:
    """Keep all its pods, with GPUs or without, off the nodes that are due for maintenance."""
    for template, _ in templates.find(Part(manifest)) if status.fence else ():
        require(template.fields["spec"], read_selector(status.fence))
