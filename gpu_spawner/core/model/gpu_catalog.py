"""What vendors and clouds write about GPUs: their labels, names and instance types, and sizes.

The sources are:

- NVIDIA: k8s-device-plugin, `internal/lm`, for feature discovery; its data sheets and vGPU guide.
- AMD: ROCm/k8s-device-plugin, `cmd/k8s-node-labeller`; AMD SMI's "GPU partitioning".
- Intel: intel-device-plugins-for-kubernetes, `cmd/gpu_plugin/labels.md` and the NFD rules in
  `platform-labeling-rules.yaml`.
- Google: Compute Engine's "GPU machine types".
- AWS: karpenter-provider-aws, which copies its labels from EC2's DescribeInstanceTypes.
- Azure: karpenter-provider-azure, `pkg/utils/supported-gpus.yaml`; "GPU accelerated" VM sizes.
- Oracle's "Compute Shapes", Scaleway's GPU instance types, and the node labels that CoreWeave,
  DigitalOcean and Alibaba Cloud document.
"""

import re
from typing import NamedTuple

from gpu_spawner.core.model.dra import MEMORY_LABEL, MODEL_LABEL

GIB = 1024  # memory is in MiB

INSTANCE_TYPE = "node.kubernetes.io/instance-type"
GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
GKE_STRATEGY = "cloud.google.com/gke-gpu-sharing-strategy"
GKE_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"
# AMD's manual has the first spelling, and its newer labellers write the second.
AMD_PARTITIONS = ("amd.com/compute-memory-partition", "amd.com/gpu.compute-memory-partition")
# Into how many GPUs each of AMD's modes cuts a card, at most. `spx` leaves it whole.
AMD_MODES = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}

# The labels whose value is a model's id, the most exact first.
MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
    "amd.com/gpu.product-name",
    MODEL_LABEL,
)
# These name a model where none of those does. Azure's label has one name for two sizes of A100, so
# the instance type comes before it.
FALLBACK_LABELS = (
    "beta.amd.com/gpu.product-name",
    "gpu.intel.com/product",
    "gpu.nvidia.com/class",
    "aliyun.accelerator/nvidia_name",
    INSTANCE_TYPE,
    "karpenter.azure.com/sku-gpu-name",
    "doks.digitalocean.com/gpu-model",
)
# The labels that give one GPU's memory, the most exact first, each with the MiB of a bare number.
# EC2 has given the sum of a machine's cards as the memory of each, so its instance type goes first.
MEMORY_UNITS = {
    "nvidia.com/gpu.memory": 1,
    MEMORY_LABEL: 1,
    "amd.com/gpu.vram": GIB,  # as in 192G
    "beta.amd.com/gpu.vram": GIB,
    "aliyun.accelerator/nvidia_mem": 1,  # as in 23028MiB
    INSTANCE_TYPE: 0,
    "eks.amazonaws.com/instance-gpu-memory": 1,
    "karpenter.k8s.aws/instance-gpu-memory": 1,
    "gpu.nvidia.com/vram": GIB,
}
# The labels by which a cloud counts a machine's cards.
COUNT_LABELS = (
    "eks.amazonaws.com/instance-gpu-count",
    "karpenter.k8s.aws/instance-gpu-count",
    "karpenter.azure.com/sku-gpu-count",
    "gpu.nvidia.com/count",
    "aliyun.accelerator/nvidia_count",
)
# What each provisioner knows of a machine's GPUs before it starts one. AWS has one name for the
# A100s of 40 GB and of 80 GB, so the memory goes with the name.
KNOWN_BEFORE_BOOT = (
    ("cloud.google.com/gke-accelerator",),
    ("eks.amazonaws.com/instance-gpu-name", "eks.amazonaws.com/instance-gpu-memory"),
    ("karpenter.k8s.aws/instance-gpu-name", "karpenter.k8s.aws/instance-gpu-memory"),
    ("karpenter.azure.com/sku-gpu-name",),
    ("k8s.amazonaws.com/accelerator",),
)


class Product(NamedTuple):
    """A card as it is sold. Both patterns are for lower case, with `-` between words."""

    name: str  # as its vendor's labeller spells it
    gigabytes: int
    words: str  # that mark it in any label. A name of several sizes means the smallest
    instance_types: str = ""  # without Azure's `standard-`, or Oracle's `vm-` or `bm-`


PRODUCTS = tuple(
    Product(*row)
    for row in (
        ("Tesla-K80", 12, "k80", r"p2-\d*xlarge|nc(6|12|24r?)(-promo)?"),
        ("Tesla-M60", 8, "m60", r"g3s?-\d*xlarge|nv(6|12|24r?)(-promo)?|nv\d+s-v[23]"),
        ("Tesla-P4", 8, "p4", ""),
        ("Tesla-P40", 24, "p40", r"nd\d+r?s"),
        ("Tesla-P100-PCIE-16GB", 16, "p100", r"nc\d+r?s-v2|render-s"),
        ("Tesla-P100-SXM2-16GB", 16, "", r"gpu2-\d"),
        ("Tesla-V100-PCIE-16GB", 16, "v100", r"nc\d+r?s-v3"),
        ("Tesla-V100-SXM2-16GB", 16, "", r"p3-\d+xlarge|gpu3-\d"),
        ("Tesla-V100-SXM2-32GB", 32, "", r"p3dn-.+|nd40r?s-v[23]"),
        ("Tesla-V100S-PCIE-32GB", 32, "v100s", ""),
        ("Tesla-T4", 16, "t4", r"g4dn-.+|nc\d+as-t4-v3"),
        ("NVIDIA-T4G", 16, "t4g", "g5g-.+"),
        ("NVIDIA-A2", 16, "a2", ""),
        ("NVIDIA-A10", 24, "a10", r"nc32ads-a10-v4|gpu-a10-\d"),
        ("NVIDIA-A10-4Q", 4, "", "nv6ads-a10-v5"),
        ("NVIDIA-A10-8Q", 8, "", "nv12ads-a10-v5"),
        ("NVIDIA-A10-12Q", 12, "", "nv18ads-a10-v5"),
        ("NVIDIA-A10-24Q", 24, "", "nv(36|72)adm?s-a10-v5"),
        ("NVIDIA-A10G", 24, "a10g", r"g5-\d*xlarge"),
        ("NVIDIA-A16", 16, "a16", ""),
        ("NVIDIA-A30", 24, "a30", ""),
        ("NVIDIA-A40", 48, "a40", ""),
        ("NVIDIA-A100-SXM4-40GB", 40, "a100", r"p4d-.+|nd\d+asr(-a100)?-v4|gpu4-8"),
        ("NVIDIA-A100-SXM4-40GB", 40, "", "a2-(high|mega)gpu-.+"),
        ("NVIDIA-A100-SXM4-80GB", 80, "", r"p4de-.+|nd\d+ams.*-v4|a2-ultragpu-.+|gpu-a100-v2-8"),
        ("NVIDIA-A100-80GB-PCIe", 80, "", r"nc\d+ads-a100-v4"),
        ("NVIDIA-L4", 24, "l4", r"gr?6-\d*xlarge|g2-standard-\d+|l4-\d-24g"),
        ("NVIDIA-L4-3Q", 3, "", "g6f-x?large"),
        ("NVIDIA-L4-6Q", 6, "", "g6f-2xlarge"),
        ("NVIDIA-L4-12Q", 12, "", "gr?6f-4xlarge"),
        ("NVIDIA-L20", 48, "l20", ""),
        ("NVIDIA-L40", 48, "l40", ""),
        ("NVIDIA-L40S", 48, "l40s", r"g6e-.+|gpu-l40s-\d|l40s-\d-48g"),
        ("NVIDIA-H100-NVL", 94, "h100-nvl", r"ncc?\d+adi?s-h100-v5"),
        ("NVIDIA-H100-PCIe", 80, "", r"h100-\d-80g"),
        ("NVIDIA-H100-80GB-HBM3", 80, "h100", r"p5-\d+xlarge|nd.+-h100-v5|gpu-h100-8"),
        ("NVIDIA-H100-80GB-HBM3", 80, "", r"a3-(high|mega|edge)gpu-.+|h100-sxm-\d-80g"),
        ("NVIDIA-H200", 141, "h200", "p5en?-.+|nd.+-h200-v5|a3-ultragpu-.+|gpu-h200-8"),
        ("NVIDIA-GH200-480GB", 96, "gh200(-480gb)?", ""),  # the 480 GB are its CPU's
        ("NVIDIA-B200", 180, "b200", "p6-b200-.+|a4-highgpu-.+|gpu-b200-8"),
        ("NVIDIA-GB200", 186, "gb200", "p6e-gb200-.+|nd.+-gb200-v6|a4x-highgpu-.+|gpu-gb200-.+"),
        ("NVIDIA-B300-SXM6-AC", 288, "b300", r"p6-b300-.+|b300-sxm-\d-288g"),
        ("NVIDIA-GB300", 288, "gb300", "nd.+-gb300-v6|a4x-maxgpu-.+|gpu-gb300-.+"),
        ("NVIDIA-RTX-A4000", 16, "a4000", ""),
        ("NVIDIA-RTX-A5000", 24, "a5000", ""),
        ("NVIDIA-RTX-A6000", 48, "a6000", ""),
        ("NVIDIA-RTX-4000-Ada-Generation", 20, "(rtx-?)?4000-?ada", ""),
        ("NVIDIA-RTX-6000-Ada-Generation", 48, "(rtx-?)?6000-?ada", ""),
        ("NVIDIA-GeForce-RTX-3090", 24, "rtx-?3090", ""),
        ("NVIDIA-GeForce-RTX-4090", 24, "rtx-?4090", ""),
        ("NVIDIA-GeForce-RTX-5090", 32, "rtx-?5090", ""),
        (
            "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition",
            96,
            "rtx-?pro-?(server-)?6000",
            "g7e-.+|g4-standard-(48|96|192|384)|nc(128|144|256|288|320)l?ds-xl-rtxpro6000bse-v6",
        ),
        ("NVIDIA-RTX-PRO-6000-12GB", 12, "", "g4-standard-6"),
        ("NVIDIA-RTX-PRO-6000-24GB", 24, "", "g4-standard-12|nc(24|32|36)l?ds-xl-rtxpro6000bse-v6"),
        ("NVIDIA-RTX-PRO-6000-48GB", 48, "", "g4-standard-24|nc(64|72)l?ds-xl-rtxpro6000bse-v6"),
        ("AMD_Radeon_Pro_V520", 8, "v520", "g4ad-.+"),
        ("AMD_Instinct_MI100", 32, "mi100", ""),
        ("AMD_Instinct_MI210", 64, "mi210", ""),
        ("AMD_Instinct_MI250X", 64, "mi250x?", ""),  # each of its two dies is a GPU
        ("AMD_Instinct_MI300A", 128, "mi300a", ""),
        ("AMD_Instinct_MI300X_OAM", 192, "mi300x", "nd.+-mi300x-v5|gpu-mi300x-8"),
        ("AMD_Instinct_MI325_OAM", 256, "mi325x?", ""),
        ("AMD_Instinct_MI350_OAM", 288, "mi35[05]x?", ""),
        ("Intel_Flex_140", 6, "flex-140", ""),  # each of its two chips is a GPU
        ("Intel_Flex_170", 16, "flex-170", ""),
        ("Intel_Max_1100", 48, "max-1100", ""),
        ("Intel_Max_1550", 128, "max-1550", ""),
        ("Habana_Gaudi", 32, "gaudi-hl-205", "dl1-24xlarge"),
    )
)
_SIZES = sorted({product.gigabytes * GIB for product in PRODUCTS})
# Error correction takes a sixteenth of some cards, and the driver a little more.
_LEAST_REPORTED = 0.92


def product_in(instance_type: str) -> Product | None:
    """Return the card that machines of this type have, if we know it."""
    words = re.sub("^(standard|vm|bm)-", "", _words(instance_type))
    return next((p for p in PRODUCTS if words and re.fullmatch(p.instance_types, words)), None)


def size_named(name: str) -> int:
    """Return the MiB that a card of this name is sold with, or 0 if the name does not tell."""
    words = _words(name)
    known = (p for p in PRODUCTS if p.words and re.search(rf"\b({p.words})\b", words))
    product = next(known, None)
    rest = re.sub(product.words, "", words) if product else words
    # A size may be part of the name, as in A100-80GB or in the vGPU profile A10-12Q.
    stated = re.search(r"\b(\d{1,3})(gb?|[qc])\b", rest)
    return GIB * (int(stated[1]) if stated else product.gigabytes if product else 0)


def size_sold(reported: int, named: int) -> int:
    """Return the MiB that a card is sold with. Either figure is 0 if it is not known."""
    # CoreWeave's label has an 80 GB card as 81.
    if not reported or _LEAST_REPORTED * named <= reported <= 1.02 * named:
        return named
    return next((size for size in _SIZES if _LEAST_REPORTED * size <= reported <= size), reported)


def reported_above(size: int) -> int:
    """Return MiB that any card which is sold with at least `size` reports more than."""
    sold = next((one for one in _SIZES if one >= size), size)
    smaller = max((one for one in _SIZES if one < size), default=0)
    return max(0, min(size - GIB // 2, max(smaller, int(_LEAST_REPORTED * sold))))


def _words(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower())
