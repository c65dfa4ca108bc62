"""Fixtures for every test. Nothing is started until a test asks for it."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from hypothesis import settings

from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.demo.kubelet import Kubelet
from gpu_spawner.formats import crds
from tests.support.cluster import Cluster

# The same examples on every run, and no deadline for a busy machine to miss.
settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared() -> Path:
    """Reference material that is kept beside the repository rather than in it."""
    path = Path(__file__).resolve().parents[2] / "shared"
    if not path.is_dir():
        pytest.skip("needs the reference material in ../shared")
    return path


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ControlPlane]:
    with ControlPlane(tmp_path_factory.mktemp("control-plane"), crds.manifests()) as plane:
        yield plane


@pytest.fixture(scope="session")
def kubelet(
    control_plane: ControlPlane, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Kubelet]:
    with Kubelet(control_plane.api, tmp_path_factory.mktemp("pods")) as kubelet:
        yield kubelet


@pytest.fixture
def cluster(
    control_plane: ControlPlane, kubelet: Kubelet, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Cluster]:
    """A cluster with no nodes and no work, and a namespace of this test's own."""
    with Cluster(control_plane, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
