import pytest

from gpu_spawner.core.model.constraints import CORDON, NOT_READY, Taint
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.kind import FormatError
from tests.support.records import GPU, amounts


def read(labels=None, **fields):
    return NODES.from_json({"metadata": {"name": "a", "labels": labels}, **fields})


def ready(status):
    return {"status": {"conditions": [{"type": "Ready", "status": status}]}}


def test_room_is_allocatable_and_withheld_devices_are_unhealthy():
    node = read(status={"capacity": {"cpu": 8, GPU: 4}, "allocatable": {"cpu": "7500m", GPU: 3}})
    assert node.allocatable == amounts(gpus=3, cpu=7.5)
    assert node.unhealthy == amounts(gpus=1)


def test_capacity_stands_in_for_allocatable_as_in_the_api_server():
    assert read(status={"capacity": {GPU: 4}}).allocatable == amounts(gpus=4)


def test_labels_describe_hardware_and_offer_nothing():
    node = read({f"{GPU}.count": 8, f"{GPU}.present": True})
    assert node.labels == {f"{GPU}.count": "8", f"{GPU}.present": "true"}
    assert node.allocatable == {}


@pytest.mark.parametrize(
    ("fields", "taints"),
    [
        ({"spec": {"taints": [{"key": "spot", "value": True}]}}, (Taint("spot", "true"),)),
        ({"spec": {"unschedulable": True}}, (CORDON,)),
        ({"spec": {"unschedulable": True, "taints": [{"key": CORDON.key}]}}, (CORDON,)),
        (ready("True"), ()),
        (ready("False"), (NOT_READY,)),
        (ready("Unknown"), (NOT_READY,)),
    ],
)
def test_a_cordon_and_a_lost_node_become_taints(fields, taints):
    assert read(**fields).taints == taints


def test_a_bad_amount_names_its_field():
    with pytest.raises(FormatError, match=r'status\.allocatable\.memory: "32GB" is not a quantity'):
        read(status={"allocatable": {"memory": "32GB"}})
