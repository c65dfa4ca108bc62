import pytest

from gpu_spawner.demo.api import ApiError
from gpu_spawner.demo.control_plane import ControlPlane
from tests.support.processes import working_in


def test_a_failed_start_leaves_no_process(tmp_path):
    malformed = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}

    with pytest.raises(ApiError, match="422"), ControlPlane(tmp_path, [malformed]):
        pass

    assert (tmp_path / "etcd.log").exists()
    assert working_in(tmp_path) == []
