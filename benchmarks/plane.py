"""A control plane of its own for a benchmark, and a dispatcher on it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.formats.appwrapper import crds
from tests.support.cluster import Cluster
from tests.support.dispatcher import DispatcherProcess


@contextmanager
def new_cluster() -> Iterator[Cluster]:
    with (
        tempfile.TemporaryDirectory(prefix="gpu-spawner-bench-") as directory,
        ControlPlane(Path(directory), crds.manifests()) as plane,
    ):
        cluster = Cluster(plane, plane.directory)
        cluster.ensure_namespace(cluster.namespace)
        yield cluster


@contextmanager
def dispatching(
    cluster: Cluster, *args: str, kubeconfig: Path | None = None
) -> Iterator[DispatcherProcess]:
    log = cluster.plane.directory / "dispatcher.log"
    dispatcher = DispatcherProcess(kubeconfig or cluster.kubeconfig, log, args, fork=False)
    try:
        yield dispatcher.says("Dispatching")
    finally:
        dispatcher.kill()
