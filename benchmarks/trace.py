"""The nodes and GPU tasks of a production cluster, read in place from `shared` beside the clone.

The data is `cluster-trace-gpu-v2023` from Alibaba's `clusterdata`, published for research and
study with Weng et al., "Beware of Fragmentation", USENIX ATC 2023.
"""

import csv
import sys
from collections.abc import Mapping
from pathlib import Path

from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.resources import CPU, MEMORY, PODS, Resources
from gpu_spawner.core.scheduling.replay import Run

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "traces"
CREDIT = "Alibaba's cluster-trace-gpu-v2023 (Weng et al., USENIX ATC 2023)"

# In GiB. The trace does not say what G2 and G3 are, so their sizes are our assumption.
_GPU_MEMORY = {"P100": 16, "T4": 16, "V100M16": 16, "A10": 24, "V100M32": 32, "G2": 32, "G3": 80}


def runs() -> list[Run]:
    """Each task that asks for a GPU. One that shared a card asks for a whole one here.

    A task that was never scheduled runs for as long as it existed.
    """
    return [
        Run(
            row["name"],
            submitted=int(row["creation_time"]),
            duration=int(row["deletion_time"]) - int(row["scheduled_time"] or row["creation_time"]),
            gpus=int(row["num_gpu"]),
            models=tuple(dict.fromkeys(filter(None, row["gpu_spec"].split("|")))),
            cpu=int(row["cpu_milli"]),
            memory=int(row["memory_mib"]) << 20,
        )
        for row in _rows("openb_pod_list_gpuspec33.csv")
        if int(row["num_gpu"])
    ]


def nodes() -> list[Node]:
    return [_node(row) for row in _rows("openb_node_list_gpu_node.csv")]


def _node(row: Mapping[str, str]) -> Node:
    gpus, cpu, memory = int(row["gpu"]), int(row["cpu_milli"]), int(row["memory_mib"]) << 20
    labels = {
        "nvidia.com/gpu.product": row["model"],
        "nvidia.com/gpu.memory": str(_GPU_MEMORY[row["model"]] * 1024),
    }
    return Node(row["sn"], Resources({NVIDIA: gpus, CPU: cpu, MEMORY: memory, PODS: 110}), labels)


def _rows(name: str) -> list[dict[str, str]]:
    if not (FOLDER / name).exists():
        sys.exit(f"This needs {name} from {CREDIT}. Put it in {FOLDER}.")
    with (FOLDER / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
