"""`gpu-spawner simulate` on large files: the CPU time and peak memory of the whole command."""

import json
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import yaml

from benchmarks.large_cluster import PODS_PER_NODE, manifests
from benchmarks.samples import Samples
from gpu_spawner.demo.stand_ins import kubelet
from gpu_spawner.formats.kind import Json
from tests.support.manifests import wrapper

_NODES = 200
_RUNS = 3
_DENSE_BYTES = 4 * 10**6
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes


def main() -> None:
    samples = Samples("simulate, on large files")
    cases: list[tuple[str, str, Callable[[], Iterator[str]]]] = [
        ("one wrapper", "floor.yaml", lambda: iter([yaml.safe_dump(wrapper("one"))])),
        (f"{_NODES} nodes, YAML", "cluster.yaml", _cluster_as_yaml),
        (f"{_NODES} nodes, JSON", "cluster.json", _cluster_as_json),
        ("dense YAML", "dense.yaml", _dense),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for title, name, pieces in cases:
            # Written in pieces, because a child's peak memory starts from its parent's.
            with (path := Path(folder, name)).open("w") as file:
                file.writelines(pieces())
            about = f"{title}, {path.stat().st_size / 10**6:.1f} MB"
            for _ in range(_RUNS):
                seconds, megabytes = measure("simulate", "-f", str(path))
                samples.add(f"{about} (CPU s)", seconds)
                samples.add(f"{about} (peak MB)", megabytes)
    samples.show()


def measure(*arguments: str) -> tuple[float, float]:
    """Run our command, and return its CPU seconds and its peak memory in MB."""
    command = [sys.executable, "-m", "gpu_spawner.cli", *arguments]
    silenced = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    child = os.posix_spawn(sys.executable, command, os.environ, file_actions=silenced)
    _, failed, usage = os.wait4(child, 0)
    if failed:
        sys.exit(f"gpu-spawner {' '.join(arguments)} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _PEAK_UNIT / 10**6


def _cluster_as_yaml() -> Iterator[str]:
    yield "apiVersion: v1\nkind: List\nitems:\n"
    for item in _cluster():
        # Through JSON, so that no value is shared and written as an alias. kubectl writes none.
        yield yaml.dump([json.loads(json.dumps(item))], Dumper=yaml.CSafeDumper)


def _cluster_as_json() -> Iterator[str]:
    yield '{"apiVersion": "v1", "kind": "List", "items": ['
    for index, item in enumerate(_cluster()):
        yield ("," if index else "") + json.dumps(item, indent=4)
    yield "]}"


def _cluster() -> Iterator[Json]:
    for item in islice(manifests(), _NODES * (1 + PODS_PER_NODE)):
        if item["kind"] == "Pod":
            item["metadata"]["uid"] = str(uuid.uuid4())
            item["status"] = kubelet.running_status(item)
        yield item
    yield wrapper("one")


def _dense() -> Iterator[str]:
    """Two bytes a value, which is as dense as a list can be."""
    yield "kind: Other\nvalues: ["
    yield "1," * (_DENSE_BYTES // 2)
    yield "]\n"


if __name__ == "__main__":
    main()
