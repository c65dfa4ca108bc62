import pytest

from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.core.model.constraints import CORDON, Placement, Taint, Toleration
from gpu_spawner.core.model.gpus import model_on
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from gpu_spawner.core.scheduling.queries.availability import availability
from tests.support.manifests import GPU, model
from tests.support.records import allocations_in, amounts, node, pod, snapshot

SLICE = "nvidia.com/mig-1g.5gb"
GKE_A100 = {"cloud.google.com/gke-accelerator": "a100"}
PARTITION = "cloud.google.com/gke-gpu-partition-size"
STRATEGY = "cloud.google.com/gke-gpu-sharing-strategy"


def available(*records, **fields):
    """Each model's title, with how many are free, how many exist and the most for one pod."""
    found = availability(allocations_in(snapshot(*records, **fields)))
    return [(one.model.title, one.free, one.total, one.most) for one in found]


@pytest.mark.parametrize(
    ("resource", "title"),
    [
        (GPU, "NVIDIA GPU"),
        (SLICE, "NVIDIA GPU slice 1g.5gb"),
        ("amd.com/gpu", "AMD GPU"),
        ("amd.com/cpx_nps4", "AMD GPU slice cpx_nps4"),
        ("gpu.intel.com/i915", "Intel GPU"),
        ("gpu.intel.com/xe", "Intel GPU"),
        ("intel.com/gpu", "Intel GPU"),
        ("habana.ai/gaudi", "Habana GPU"),
    ],
)
def test_each_vendors_resource_is_a_gpu(resource, title):
    assert available(node(resources={resource: 2})) == [(title, 2, 2, 2)]


@pytest.mark.parametrize(
    "resource", ["gpu.intel.com/i915_monitoring", "nvidia.com/gpumem", "rdma/hca"]
)
def test_other_devices_are_not(resource):
    assert available(node(resources={resource: 2})) == []


def test_the_admin_can_add_a_resource():
    settings = Settings(gpu_resources=("example.com/npu",))
    found = available(node(resources={"example.com/npu": 2}), settings=settings)
    assert found == [("example.com/npu", 2, 2, 2)]


@pytest.mark.parametrize(
    ("labels", "title", "memory"),
    [
        (model("Tesla-T4", 15360), "Tesla T4", 16384),
        (model("Own-1", "plenty"), "Own 1", 0),
        ({"cloud.google.com/gke-accelerator": "nvidia-l4"}, "nvidia l4", 24576),
        ({"k8s.amazonaws.com/accelerator": "nvidia-tesla-v100"}, "nvidia tesla v100", 16384),
        (
            {
                "eks.amazonaws.com/instance-gpu-name": "a10g",
                "eks.amazonaws.com/instance-gpu-memory": "24576",
            },
            "a10g",
            24576,
        ),
        ({"cloud.google.com/gke-accelerator": "nvidia-l4"} | model("L4", 23034), "L4", 24576),
    ],
)
def test_the_model_comes_from_the_nodes_labels(labels, title, memory):
    found = model_on(labels, GPU)
    assert (found.title, found.memory) == (title, memory)
    assert labels[found.label] == found.name


def test_a_slice_has_its_own_memory_and_not_the_whole_cards():
    assert model_on(model("A100", 40960), SLICE).memory == 5120


@pytest.mark.parametrize(
    ("resource", "labels"),
    [
        (f"{GPU}.shared", model("T4")),
        (GPU, model("T4-SHARED")),
        (GPU, model("T4") | {f"{GPU}.replicas": "4"}),
        (GPU, model("T4") | {f"{GPU}.sharing-strategy": "mps"}),
        (GPU, model("T4") | {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}),
    ],
)
def test_a_shared_gpu_counts_as_one_share(resource, labels):
    assert available(node(resources={resource: 4}, labels=labels)) == [("T4 (shared)", 4, 4, 1)]


@pytest.mark.parametrize(
    ("labels", "title", "memory", "own_memory"),
    [
        (model("A100-MIG-1g.5gb", 4864), "A100 slice 1g.5gb", 4864, True),
        (model("A100-MIG-1c.2g.10gb-SHARED"), "A100 slice 1c.2g.10gb (shared)", 10240, False),
        (model("A100", 40960) | {PARTITION: "3g.20gb"}, "A100 slice 3g.20gb", 20480, True),
        (model("A100", 40960) | {STRATEGY: "time-sharing"}, "A100 (shared)", 40960, False),
        (
            model("A100", 40960)
            | {STRATEGY: "mps", "cloud.google.com/gke-max-shared-clients-per-gpu": "4"},
            "A100 (shared)",
            10240,
            True,
        ),
        (
            model("T4", 15360) | {f"{GPU}.sharing-strategy": "mps", f"{GPU}.replicas": "10"},
            "T4 (shared)",
            1536,
            True,
        ),
    ],
)
def test_part_of_a_card_is_described_as_what_a_user_gets(labels, title, memory, own_memory):
    found = model_on(labels, GPU)
    assert (found.title, found.memory, found.own_memory) == (title, memory, own_memory)
    assert not found.whole


def test_gkes_whole_shared_and_partitioned_cards_are_listed_apart():
    sharings = [GKE_A100, GKE_A100 | {STRATEGY: "time-sharing"}, GKE_A100 | {PARTITION: "1g.5gb"}]
    assert available(*(node(gpus=4, labels=labels) for labels in sharings)) == [
        ("a100", 4, 4, 4),
        ("a100 slice 1g.5gb", 4, 4, 4),
        ("a100 (shared)", 4, 4, 1),
    ]
    models = [model_on(labels, GPU) for labels in sharings]
    chosen = ModelLabels(snapshot(*(node(gpus=4, labels=labels) for labels in sharings)))
    assert {one.id: [term.key for term in chosen.affinity(one).terms[0]] for one in models} == {
        "a100": [PARTITION, STRATEGY],
        "a100-time-sharing": [PARTITION],
        "a100-1g.5gb": [STRATEGY],
    }


def test_nodes_of_one_model_are_listed_together():
    nodes = node("a", gpus=2, labels=model("T4")), node(gpus=4, labels=model("T4"))
    assert available(*nodes, pod("a", gpus=1)) == [("T4", 5, 6, 4)]


def test_a_cordoned_nodes_gpus_exist_but_are_not_free():
    assert available(node(gpus=2, taints=(CORDON,))) == [("NVIDIA GPU", 0, 2, 2)]


def test_gpus_of_unknown_number_that_are_away_may_still_be_asked_for():
    away = node(unhealthy=amounts(gpus=1), uncounted=(GPU,))
    assert available(away) == [("NVIDIA GPU", 0, 1, 8)]
    assert available(node(gpus=2, uncounted=(GPU,))) == [("NVIDIA GPU", 2, 2, 2)]


def test_a_placeholders_gpu_is_free():
    assert available(node("a", gpus=1), pod("a", gpus=1, priority=-10)) == [("NVIDIA GPU", 1, 1, 1)]


def test_whole_gpus_come_first_and_small_before_large():
    found = available(
        node(gpus=1, labels=model("A100", 40960), resources={SLICE: 7}),
        node(gpus=1, labels=model("T4", 15360)),
    )
    assert [title for title, *_ in found] == ["T4", "A100", "A100 slice 1g.5gb"]


def test_a_slice_tolerates_the_taint_of_its_gpu_node():
    placement = Placement(tuple(tolerations_for(Settings(), SLICE)))
    assert placement.untolerated((Taint(GPU, "present"),)) is None


def test_the_admins_tolerations_go_by_model():
    settings = Settings(tolerations={"A100": (Toleration("costly"),)})
    assert Toleration("costly") in tolerations_for(settings, GPU, "A100")
    assert Toleration("costly") not in tolerations_for(settings, GPU, "T4")
