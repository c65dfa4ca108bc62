import pytest

from gpu_spawner.core.model.gpus import GpuNeed, model_on, names_on
from gpu_spawner.formats.k8s.node import NODES
from tests.support.manifests import GPU, model

GKE = "cloud.google.com/gke-accelerator"
TYPE, PRODUCT = "node.kubernetes.io/instance-type", f"{GPU}.product"
AWS, AWS_MEMORY = "karpenter.k8s.aws/instance-gpu-name", "karpenter.k8s.aws/instance-gpu-memory"
AMD, INTEL = "amd.com/gpu", "gpu.intel.com/i915"
MI300X = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}
CPX = {"amd.com/compute-memory-partition": "cpx_nps4"}
FLEX = {"gpu.intel.com/product": "Flex_170"}
TWO_CARDS = {"gpu.intel.com/cards": "card0.card1"}
A100 = model("A100", 40536)


@pytest.mark.parametrize(
    ("need", "labels", "met"),
    [
        (GpuNeed(), {}, True),
        (GpuNeed(memory=40 * 1024), A100, True),
        (GpuNeed(memory=41 * 1024), A100, False),
        (GpuNeed(memory=16 * 1024), model("T4", 15360), True),
        (GpuNeed(memory=17 * 1024), model("T4", 15360), False),
        (GpuNeed(whole=True), A100, True),
        (GpuNeed(whole=True), model("A100-SHARED"), False),
        (GpuNeed(("a100-shared",), whole=True), model("A100-SHARED"), True),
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


def labels_of(labels, resource=GPU, listed=1):
    """The labels as they are once a node that lists so many of the resource has been read."""
    written = {"metadata": {"name": "a", "labels": labels}}
    return NODES.from_json(written | {"status": {"capacity": {resource: listed}}}).labels


def gigabytes(labels, resource=GPU, listed=1):
    return model_on(labels_of(labels, resource, listed), resource).memory / 1024


@pytest.mark.parametrize(
    ("labels", "size"),
    [
        (model("NVIDIA-L4", 23034), 24),
        (model("NVIDIA-A10G", 22731), 24),
        (model("Tesla-T4", 15109), 16),
        (model("NVIDIA-L40S", 46068), 48),
        (model("NVIDIA-A100-SXM4-40GB", 40536), 40),
        (model("A100", 81920), 80),
        (model("NVIDIA-H100-NVL", 95830), 94),
        (model("NVIDIA-H200", 143771), 141),
        (model("NVIDIA-GB200", 189471), 186),
        (model("NVIDIA-RTX-5880-Ada-Generation", 46068), 48),
        (model("NVIDIA-GeForce-RTX-2080-Ti", 11264), 11),
        (model("NVIDIA-GeForce-RTX-4090-Laptop-GPU", 16376), 16),
        (model("NVIDIA-L40S-24Q", 24576), 24),
        (model("Own", "40Gi"), 40),
        (model("Own", "lots"), 0),
        (model("NVIDIA-L4", 0), 24),
        ({PRODUCT: "NVIDIA-GH200-480GB"}, 96),
        ({PRODUCT: "GRID-A100D-20C"}, 20),
        ({PRODUCT: "NVIDIA-RTX-A2000-12GB"}, 12),
        ({GKE: "nvidia-tesla-p4"}, 8),
        ({GKE: "nvidia-tesla-t4-vws"}, 16),
        ({GKE: "nvidia-h100-mega-80gb"}, 80),
        ({GKE: "nvidia-b200"}, 180),
        ({GKE: "nvidia-gb200"}, 186),
        ({GKE: "nvidia-rtx-pro-6000"}, 96),
        ({GKE: "nvidia-rtx-pro-6000", TYPE: "g4-standard-12"}, 24),
        ({GKE: "nvidia-z1"}, 0),
        ({"k8s.amazonaws.com/accelerator": "nvidia-a10g"}, 24),
        ({AWS: "l4", AWS_MEMORY: "22888"}, 24),
        ({AWS: "l4", AWS_MEMORY: "91553", TYPE: "g6.12xlarge"}, 24),
        ({AWS: "l4", AWS_MEMORY: "5722", TYPE: "g6f.2xlarge"}, 6),
        ({AWS: "rtx-pro-server-6000"}, 96),
        ({"karpenter.azure.com/sku-gpu-name": "A100"}, 40),
        ({"karpenter.azure.com/sku-gpu-name": "A100", TYPE: "Standard_NC24ads_A100_v4"}, 80),
        ({"gpu.nvidia.com/class": "H100_NVLINK_80GB", "gpu.nvidia.com/vram": "81"}, 80),
        ({"gpu.nvidia.com/class": "Quadro_RTX_4000", "gpu.nvidia.com/vram": "8"}, 8),
        ({"aliyun.accelerator/nvidia_mem": "23028MiB"}, 24),
        ({"doks.digitalocean.com/gpu-model": "h100"}, 80),
    ],
)
def test_a_whole_card_has_the_size_that_it_is_sold_as(labels, size):
    assert gigabytes(labels) == size


@pytest.mark.parametrize(
    ("instance_type", "name", "size"),
    [
        ("Standard_NC4as_T4_v3", "Tesla-T4", 16),
        ("standard_nc24ads_a100_v4", "NVIDIA-A100-80GB-PCIe", 80),
        ("Standard_ND96asr_v4", "NVIDIA-A100-SXM4-40GB", 40),
        ("Standard_ND96amsr_A100_v4", "NVIDIA-A100-SXM4-80GB", 80),
        ("Standard_NC40ads_H100_v5", "NVIDIA-H100-NVL", 94),
        ("Standard_ND96isr_H100_v5", "NVIDIA-H100-80GB-HBM3", 80),
        ("Standard_NC6s_v3", "Tesla-V100-PCIE-16GB", 16),
        ("Standard_ND40rs_v2", "Tesla-V100-SXM2-32GB", 32),
        ("Standard_NV6ads_A10_v5", "NVIDIA-A10-4Q", 4),
        ("Standard_NV72ads_A10_v5", "NVIDIA-A10-24Q", 24),
        ("g4dn.metal", "Tesla-T4", 16),
        ("g5.xlarge", "NVIDIA-A10G", 24),
        ("g6e.12xlarge", "NVIDIA-L40S", 48),
        ("p4de.24xlarge", "NVIDIA-A100-SXM4-80GB", 80),
        ("p5en.48xlarge", "NVIDIA-H200", 141),
        ("a2-highgpu-1g", "NVIDIA-A100-SXM4-40GB", 40),
        ("g2-standard-8", "NVIDIA-L4", 24),
        ("VM.GPU.A10.1", "NVIDIA-A10", 24),
        ("L40S-1-48G", "NVIDIA-L40S", 48),
        ("Standard_ND96isr_MI300X_v5", "", 0),
        ("n1-standard-4", "", 0),
        ("g6-standard-2", "", 0),
        ("k3s", "", 0),
    ],
)
def test_an_instance_type_tells_which_nvidia_card_it_has(instance_type, name, size):
    found = model_on({TYPE: instance_type}, GPU)
    assert (found.name, found.memory) == (name, size * 1024)


@pytest.mark.parametrize(
    ("resource", "labels", "size"),
    [
        (AMD, MI300X, 192),
        (AMD, {"amd.com/gpu.vram": "48G"}, 48),
        (AMD, {"beta.amd.com/gpu.vram.16G": "1"}, 16),
        (AMD, {"amd.com/gpu.vram.16G": "1", "amd.com/gpu.vram.32G": "2"}, 16),
        (AMD, {TYPE: "Standard_ND96isr_MI300X_v5"}, 192),
        (AMD, MI300X | CPX, 24),
        (AMD, MI300X | CPX | {"amd.com/gpu.vram": "192G"}, 24),
        (AMD, {"amd.com/gpu.compute-memory-partition": "dpx_nps1", "amd.com/gpu.vram": "96G"}, 96),
        ("amd.com/qpx_nps4", MI300X, 48),
        ("amd.com/spx_nps1", MI300X, 192),
        (INTEL, {"gpu.intel.com/product": "Max_1100"}, 48),
        (INTEL, model("Tesla-T4", 15360), 0),
    ],
)
def test_other_vendors_memory_is_read_in_their_own_units(resource, labels, size):
    assert gigabytes(labels, resource) == size


@pytest.mark.parametrize(
    ("resource", "labels", "size"),
    [
        ("nvidia.com/mig-3g.40gb", {}, 40),
        ("nvidia.com/mig-3g.40gb", {"nvidia.com/mig-3g.40gb.memory": "40192"}, 40),
        ("nvidia.com/mig-1g.23gb", {"nvidia.com/mig-1g.23gb.memory": "20992"}, 20.5),
        ("nvidia.com/mig-1g.23gb", model("NVIDIA-B200", 183359), 23),
        (GPU, model("NVIDIA-GB200-MIG-1g.24gb", 20480), 20),
        (GPU, A100 | {"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}, 5),
    ],
)
def test_a_slice_has_the_memory_of_its_own_label_or_else_of_its_name(resource, labels, size):
    assert gigabytes(labels, resource) == size


@pytest.mark.parametrize(
    ("resource", "listed", "labels", "title"),
    [
        (INTEL, 20, TWO_CARDS, "Intel GPU (shared)"),
        (INTEL, 2, TWO_CARDS, "Intel GPU"),
        (INTEL, 20, {}, "Intel GPU"),
        (INTEL, 4, FLEX | {"gpu.intel.com/device.count": "2"}, "Flex 170 (shared)"),
        (
            "gpu.intel.com/xe",
            5,
            {"gpu.intel.com/device-id.0300-e20b.count": 1},
            "Intel GPU (shared)",
        ),
        (
            INTEL,
            4,
            TWO_CARDS | {"gpu.intel.com/gpu-numbers": "0.1", "gpu.intel.com/gpu-numbers2": "Z.2.3"},
            "Intel GPU",
        ),
        (AMD, 64, MI300X | CPX, "AMD Instinct MI300X OAM slice cpx_nps4"),
        (AMD, 8, MI300X | dict.fromkeys(CPX, "spx_nps1"), "AMD Instinct MI300X OAM"),
        ("amd.com/cpx_nps4", 64, {}, "AMD GPU slice cpx_nps4"),
        (GPU, 4, {AWS: "t4", "karpenter.k8s.aws/instance-gpu-count": "1"}, "t4 (shared)"),
        (GPU, 10, model("T4") | {f"{GPU}.count": "1"}, "T4 (shared)"),
        (GPU, 2, model("T4") | {f"{GPU}.count": "1"}, "T4"),
        (GPU, 4, model("T4") | {f"{GPU}.count": "1", f"{GPU}.sharing-strategy": "none"}, "T4"),
        (GPU, 7, model("A100-MIG-1g.5gb") | {"gpu.nvidia.com/count": "1"}, "A100 slice 1g.5gb"),
    ],
)
def test_a_part_of_a_card_is_called_so_whoever_made_it(resource, listed, labels, title):
    assert model_on(labels_of(labels, resource, listed), resource).title == title


def test_intels_memory_is_that_of_all_a_nodes_cards():
    assert gigabytes(TWO_CARDS | {"gpu.intel.com/memory.max": 32 << 30}, INTEL, 2) == 16


@pytest.mark.parametrize(
    ("resource", "listed", "labels", "now", "stored"),
    [
        (GPU, 1, {TYPE: "g5.xlarge"}, "NVIDIA-A10G", GPU),
        (GPU, 1, {AWS: "a10g", TYPE: "g5.xlarge"}, "a10g", "a10g"),
        (GPU, 8, {AWS: "a100", TYPE: "p4de.24xlarge"}, "NVIDIA-A100-SXM4-80GB", "a100"),
        (GPU, 10, model("T4") | {f"{GPU}.count": "1"}, "T4-shared", "T4"),
        (INTEL, 2, FLEX, f"{INTEL}:Flex_170", INTEL),
        (INTEL, 20, TWO_CARDS, f"{INTEL}:shared", INTEL),
        (
            AMD,
            64,
            MI300X | CPX,
            f"{AMD}:AMD_Instinct_MI300X_OAM-cpx_nps4",
            f"{AMD}:AMD_Instinct_MI300X_OAM",
        ),
    ],
)
def test_a_model_still_answers_to_an_id_that_was_stored(resource, listed, labels, now, stored):
    labels = labels_of(labels, resource, listed)
    assert model_on(labels, resource).id == now
    assert {now.lower(), stored.lower()} <= names_on(labels, resource)


def test_a_share_does_not_go_by_the_name_of_its_instance_types_whole_card():
    assert names_on(model("Tesla-T4-SHARED") | {TYPE: "g4dn.xlarge"}, GPU) == {"tesla-t4-shared"}
