"""A control plane apart from the session's: upstream's CRDs clash with ours and with each other."""

import pytest

from gpu_spawner.demo.control_plane import ControlPlane
from gpu_spawner.demo.stand_ins.kubelet import Kubelet
from tests.support import kueue, kueue_states, upstream_crds
from tests.support.cluster import THRIFTY, Cluster


@pytest.fixture(scope="package")
def control_plane(shared_or_none, tmp_path_factory):
    crds = upstream_crds.load(shared_or_none, upstream_crds.OURS_AND_KUEUE)
    with ControlPlane(tmp_path_factory.mktemp("control-plane"), crds, THRIFTY) as plane:
        yield plane


@pytest.fixture(scope="package")
def kubelet(control_plane, tmp_path_factory):
    with Kubelet(control_plane.api, tmp_path_factory.mktemp("pods")) as kubelet:
        yield kubelet


@pytest.fixture
def installed():
    """The sets of CRDs that the cluster has. Parametrize this for others."""
    return upstream_crds.OURS_AND_KUEUE


@pytest.fixture
def cluster(installed, shared_or_none, control_plane, kubelet, tmp_path_factory):
    upstream_crds.install(control_plane.api, upstream_crds.load(shared_or_none, installed))
    with Cluster(control_plane, tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def recorded(shared):
    """Kueue's states, as a running one wrote them."""
    return kueue.recorded(shared)


@pytest.fixture
def states(shared_or_none):
    """The recorded states where they are at hand, else our minimal ones."""
    return kueue.recorded(shared_or_none) if shared_or_none else kueue_states.MINIMAL
