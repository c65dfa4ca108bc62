"""`gpu-spawner replay` of a production trace, beside the first release's `simulate` of its tasks.

Each figure is the CPU time of the whole command, on the same nodes.
"""

import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks import trace
from benchmarks.samples import Samples
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpu_model import NVIDIA
from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.core.scheduling.replay import Run
from gpu_spawner.demo.nodes import manifest
from gpu_spawner.formats.kind import Json
from tests.support import release
from tests.support.manifests import pod, wrapper

_ROUNDS = 3
_TARGET = 3
_PRODUCT = "nvidia.com/gpu.product"


def main(rounds: int = _ROUNDS) -> None:
    runs, nodes = trace.runs(), trace.nodes()
    one_of_each = {(node.labels[_PRODUCT], node.allocatable[NVIDIA]): node for node in nodes}
    print(f"\n{len(runs):,} tasks from {trace.CREDIT}")
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        released = release.environment(release.install(folder / "release"))
        run_list = _write_runs(folder / "runs.csv", runs)
        wrappers = _write_list(folder / "wrappers.json", map(_wrapper, runs))
        # Hardly anybody waits on the whole cluster. On the small one, the line is long.
        for cluster in (list(one_of_each.values()), nodes):
            gpus = sum(node.allocatable[NVIDIA] for node in cluster)
            samples = Samples(f"On {len(cluster):,} nodes with {gpus:,} GPUs (CPU)")
            files = "-f", _write_list(folder / "nodes.json", map(_node, cluster))
            for _ in range(rounds):
                theirs, fates = _measure(["simulate", *files, wrappers], released)
                ours, figures = _measure(["replay", "--runs", run_list, *files], {})
                assert len(json.loads(fates)) == json.loads(figures)["runs"] == len(runs)
                samples.add("the first release's simulate (s)", theirs)
                samples.add("replay (s)", ours)
                samples.add("as a multiple", ours / theirs, at_most=_TARGET)
                samples.add("mean wait in the replay (s)", json.loads(figures)["wait_mean"])
                samples.add("runs that never started", json.loads(figures)["never_started"])
            samples.show()


def _measure(arguments: Sequence[str | Path], env: Mapping[str, str]) -> tuple[float, bytes]:
    command = [sys.executable, "-m", "gpu_spawner.cli", *arguments, "-o", "json"]
    before = _children_cpu()
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{arguments[0]} failed: {done.stderr.decode()}")
    return _children_cpu() - before, done.stdout


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _write_runs(path: Path, runs: Iterable[Run]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["name", "submitted", "duration", "gpus", "models", "cpu", "memory"])
        for run in runs:
            needs = run.gpus, "|".join(run.models), f"{run.cpu}m", run.memory
            writer.writerow([run.name, run.submitted, run.duration, *needs])
    return path


def _write_list(path: Path, items: Iterable[Json]) -> Path:
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": list(items)}))
    return path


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
