import pytest

from gpu_spawner.core.model.gpus import GpuNeed
from tests.support.manifests import GPU, model

GKE = "cloud.google.com/gke-accelerator"
A100 = model("A100", 40536)


@pytest.mark.parametrize(
    ("need", "labels", "met"),
    [
        (GpuNeed(), {}, True),
        (GpuNeed(memory=40 * 1024), A100, True),
        (GpuNeed(memory=41 * 1024), A100, False),
        (GpuNeed(memory=16 * 1024), model("T4", 15360), False),
        (GpuNeed(memory=1), {}, False),
        (GpuNeed(memory=1), model("A100-SHARED", 40536), False),
        (GpuNeed(memory=40 * 1024), {GKE: "nvidia-tesla-a100"}, True),
        (GpuNeed(("t4", "a100")), A100, True),
        (GpuNeed(("T4",)), A100, False),
        (GpuNeed(("A100",)), model("A100-SHARED"), False),
        (GpuNeed(("nvidia-tesla-a100",)), A100 | {GKE: "nvidia-tesla-a100"}, True),
        (GpuNeed(("T4", "A100"), memory=80 * 1024), A100, False),
        (GpuNeed(("T4", "A100"), only="T4"), A100, False),
        (GpuNeed(never=("a100",)), A100, False),
        (GpuNeed(never=("A100",)), {}, True),
    ],
)
def test_a_node_meets_a_need_by_its_labels(need, labels, met):
    assert need.met_on(labels, GPU) is met
