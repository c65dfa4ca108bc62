import pytest

from gpu_spawner.core.model.gpus import NVIDIA, GpuModel, GpuNeed
from gpu_spawner.hub.options.gpus import Candidate, for_need

GIB = 1024
MIG = "nvidia.com/mig-3g.40gb"
T4 = GpuModel(name="T4", memory=15 * GIB)
A100 = GpuModel(name="A100", memory=40536)
SHARE = GpuModel(name="L4-SHARED", memory=24 * GIB, shared=True, own_memory=False)
SLICE = GpuModel(MIG, "H100", memory=40 * GIB, slice="3g.40gb")
AMD = GpuModel("amd.com/gpu")


def any_of(*models, memory=0):
    return GpuNeed(tuple(model.id for model in models), memory * GIB)


def under(resource, need):
    return Candidate(GpuModel(resource), need)


@pytest.mark.parametrize(
    ("need", "count", "expected"),
    [
        (any_of(T4), 1, [Candidate(T4)]),
        (any_of(T4, A100), 1, [under(NVIDIA, any_of(T4, A100))]),
        (any_of(memory=40), 1, [under(r, any_of(memory=40)) for r in (NVIDIA, MIG)]),
        (any_of(T4, A100, memory=20), 1, [under(NVIDIA, any_of(A100, memory=20))]),
        (any_of(T4, AMD), 1, [under(NVIDIA, any_of(T4)), Candidate(AMD)]),
        (any_of(T4, SHARE), 1, [under(NVIDIA, any_of(T4, SHARE))]),
        (any_of(T4, SHARE), 2, [under(NVIDIA, any_of(T4))]),
        (any_of(T4, memory=40), 1, []),
        (any_of(memory=41), 1, []),
    ],
)
def test_a_need_is_one_pod_for_each_resource_name(need, count, expected):
    assert for_need([T4, A100, SHARE, SLICE, AMD], need, count) == expected
