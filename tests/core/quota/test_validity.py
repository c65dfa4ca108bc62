"""What a wrapper may create in the queue's own namespace."""

import pytest

from gpu_spawner.core.model.workload import Item, Request, Workload
from gpu_spawner.core.quota.validity import Allows, OwnNamespace


@pytest.mark.parametrize("name", ["gpu-spawner-hub-reports", "gpu-spawner-history"])
def test_no_wrapper_may_stand_in_for_what_a_hub_reports(name):
    forged = Workload("queue", "forged", Request(items=(Item("v1", "ConfigMap", name),)))
    objection = OwnNamespace("queue", Allows.ANY_WORK).objection(forged, from_a_hub=False)
    assert f"ConfigMap/{name} belongs to the queue" in objection
