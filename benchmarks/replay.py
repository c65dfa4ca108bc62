"""`gpu-spawner replay` of a production trace, beside `simulate` of the same tasks.

Each figure is the CPU time of the whole command, on the same nodes.
"""

import csv
import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from random import Random

from benchmarks import trace
from benchmarks.samples import Samples
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.core.scheduling.replay import Run
from gpu_spawner.demo.stand_ins.nodes import manifest
from gpu_spawner.formats.kind import Json
from tests.support.manifests import pod, settings, wrapper

_ROUNDS = 3
_TARGET = 3
_USERS = 50
_WITH_RESERVATIONS = 1000  # the whole trace would take too long to repeat
_BEGINS = datetime(2026, 1, 5, tzinfo=UTC).timestamp()  # the trace's own clock starts at 0
_PRODUCT = "nvidia.com/gpu.product"


def main(rounds: int = _ROUNDS) -> None:
    runs, nodes = trace.runs(), trace.nodes()
    one_of_each = {(node.labels[_PRODUCT], node.allocatable[NVIDIA]): node for node in nodes}
    print(f"\n{len(runs):,} tasks from {trace.CREDIT}")
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        run_list = _write_runs(folder / "runs.csv", runs)
        wrappers = _write_list(folder / "wrappers.json", map(_wrapper, runs))
        small = _write_list(folder / "small.json", map(_node, one_of_each.values()))
        whole = _write_list(folder / "whole.json", map(_node, nodes))
        fair = _write_list(folder / "fair.json", [settings(fairShareHalfLife="7d")])
        windows = _write_list(folder / "windows.json", map(_reservation, range(100)))
        first_runs = _write_runs(folder / "first.csv", runs[:_WITH_RESERVATIONS])
        # On the small cluster, the line is long. Hardly anybody waits on the whole one.
        for title, cluster in (("51 GPUs", small), ("all nodes", whole)):
            samples = Samples(f"On {title} (CPU)")
            for _ in range(rounds):
                floor, fates = _measure("simulate", "-f", cluster, wrappers)
                plain, figures = _measure("replay", "--runs", run_list, "-f", cluster)
                assert len(fates) == figures["runs"] == len(runs)
                samples.add("simulate (s)", floor)
                samples.add("replay (s)", plain)
                samples.add("as a multiple", plain / floor, at_most=_TARGET)
                samples.add("mean wait in the replay (s)", figures["wait_mean"])
            samples.show()
        _beside_plain("With fair share", run_list, small, fair, rounds)
        title = f"The first {_WITH_RESERVATIONS:,} tasks, with 100 weekly reservations"
        _beside_plain(title, first_runs, small, windows, rounds)


def _beside_plain(title: str, runs: Path, cluster: Path, feature: Path, rounds: int) -> None:
    samples, command = Samples(f"{title}, on 51 GPUs (CPU)"), ("replay", "--runs", runs, "-f")
    for _ in range(rounds):
        (plain, _), (ours, _) = _measure(*command, cluster), _measure(*command, cluster, feature)
        samples.add("without (s)", plain)
        samples.add("with (s)", ours)
        samples.add("as a multiple", ours / plain, at_most=2)
    samples.show()


def _measure(*arguments: str | Path) -> tuple[float, Json]:
    command = [sys.executable, "-m", "gpu_spawner.cli", *arguments, "-o", "json"]
    before = _children_cpu()
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{arguments[0]} failed: {done.stderr.decode()}")
    return _children_cpu() - before, json.loads(done.stdout)


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _write_runs(path: Path, runs: Iterable[Run]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["name", "submitted", "duration", "gpus", "models", "cpu", "memory", "user"]
        )
        chance = Random(0)
        for run in runs:
            needs = run.gpus, "|".join(run.models), f"{run.cpu}m", run.memory
            user = f"user-{chance.randrange(_USERS)}"
            writer.writerow([run.name, _BEGINS + run.submitted, run.duration, *needs, user])
    return path


def _write_list(path: Path, items: Iterable[Json]) -> Path:
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": list(items)}))
    return path


def _reservation(number: int) -> Json:
    """Four GPUs for an hour each week."""
    start = datetime.fromtimestamp(_BEGINS + number * WEEK // 100, UTC)
    spec = {"team": f"class-{number}", "gpus": 4, "from": start.isoformat(), "for": "1h"}
    meta = {"name": f"class-{number}", "namespace": "gpu-spawner"}
    kind = {"apiVersion": "gpu-spawner.internal/v1", "kind": "Reservation"}
    return kind | {"metadata": meta, "spec": spec | {"weekly": True}}


def _node(node: Node) -> Json:
    has = node.allocatable
    cpu, memory = f"{has[CPU]}m", str(has[MEMORY])
    return manifest(node.name, cpu=cpu, memory=memory, gpus=has[NVIDIA], labels=node.labels)


def _wrapper(run: Run) -> Json:
    work = pod(run.name, run.gpus, cpu=f"{run.cpu}m", memory=str(run.memory))
    if run.models:
        term = {"matchExpressions": [{"key": _PRODUCT, "operator": "In", "values": run.models}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
        work["spec"]["affinity"] = {"nodeAffinity": required}
    return wrapper(run.name, work)


if __name__ == "__main__":
    main()
