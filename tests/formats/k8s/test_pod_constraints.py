import pytest

from gpu_spawner.core.model.constraints import Access
from gpu_spawner.formats.k8s.pod_constraints import VOLUMES
from gpu_spawner.formats.kind import convert
from tests.support.records import ZONE

OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
CLAIMED = {"claimRef": {"namespace": "hub", "name": "home"}}
TERMS = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["a"]}]}]
IN_A = {"nodeAffinity": {"required": {"nodeSelectorTerms": TERMS}}}


def read(spec, labels=None, phase="Bound"):
    document = {"metadata": {"labels": labels}, "spec": spec, "status": {"phase": phase}}
    return VOLUMES.read(convert(document, VOLUMES.fields))


def test_node_affinity_holds_a_claim_to_its_zone():
    claim, volume = read(CLAIMED | IN_A)
    assert (claim, volume.place) == (("hub", "home"), "a")
    assert volume.reach.matches("n1", {ZONE: "a"})
    assert not volume.reach.matches("n1", {})


@pytest.mark.parametrize("label", [ZONE, OLD_ZONE])
@pytest.mark.parametrize(
    ("node_labels", "reached"),
    [({ZONE: "a"}, True), ({ZONE: "b"}, True), ({ZONE: "c"}, False), ({}, True)],
)
def test_a_zone_label_keeps_out_only_nodes_of_other_zones(label, node_labels, reached):
    _, volume = read(CLAIMED, {label: "a__b"})
    assert volume.reach.matches("n1", node_labels) is reached


@pytest.mark.parametrize(
    ("spec", "phase"),
    [
        (IN_A, "Available"),
        (CLAIMED | IN_A, "Released"),
        (CLAIMED | IN_A, "Failed"),
    ],
)
def test_a_volume_that_no_claim_has_has_no_record(spec, phase):
    assert read(spec, phase=phase) is None


DISK = {"csi": {"driver": "disk.example.com"}}


@pytest.mark.parametrize(
    ("source", "modes", "access"),
    [
        (DISK, ["ReadWriteOnce"], Access.ONE_NODE),
        ({"iscsi": {"lun": 0}}, ["ReadWriteOnce"], Access.ONE_NODE),
        ({"gcePersistentDisk": {"pdName": "home"}}, ["ReadWriteOnce"], Access.ONE_NODE),
        (DISK, ["ReadWriteOncePod"], Access.ONE_POD),
        (DISK, ["ReadWriteMany"], Access.MANY_NODES),
        (DISK, ["ReadWriteOnce", "ReadOnlyMany"], Access.MANY_NODES),
        (DISK, [], Access.MANY_NODES),
        ({"nfs": {"path": "/home"}}, ["ReadWriteOnce"], Access.MANY_NODES),
        ({"hostPath": {"path": "/home"}}, ["ReadWriteOnce"], Access.MANY_NODES),
        ({"nfs": {"path": "/home"}}, ["ReadWriteOncePod"], Access.ONE_POD),
    ],
)
def test_only_a_volume_that_is_attached_is_held_to_one_node(source, modes, access):
    _, volume = read(CLAIMED | source | {"accessModes": modes})
    assert volume.access is access
