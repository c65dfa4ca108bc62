import pytest

from gpu_spawner.demo.stand_ins.machines import pool_manifest
from gpu_spawner.formats.node_pools import MACHINE_APIS, hostnames_to_copy
from tests.support.records import ZONE, node


@pytest.mark.parametrize(
    ("provider", "zone"),
    [
        ({"instanceType": "g5", "placement": {"availabilityZone": "us-east-1a"}}, "us-east-1a"),
        ({"machineType": "a2", "zone": "us-central1-b"}, "us-central1-b"),
        ({"vmSize": "NC4", "location": "eastus", "zone": "2"}, "eastus-2"),
        ({"vmSize": "NC4", "location": "westus", "zone": ""}, None),
    ],
)
def test_a_machine_set_is_in_the_zone_that_its_provider_names(provider, zone):
    manifest = pool_manifest("gpu", maximum=1)
    manifest["spec"]["template"]["spec"]["providerSpec"] = {"value": provider}
    assert MACHINE_APIS[0].pools.from_json(manifest).pool.shape.labels.get(ZONE) == zone


@pytest.mark.parametrize(
    ("karpenter", "cluster_autoscaler", "changes"),
    [
        (True, False, {"karpenters": "k", "in-a-group": "g"}),
        (True, True, {"karpenters": "k", "copied": None}),
        (False, True, {"copied": None}),
        (False, False, {"copied": None}),
    ],
)
def test_a_hostname_is_copied_for_karpenter_and_never_into_cluster_autoscalers_template(
    karpenter, cluster_autoscaler, changes
):
    theirs, ours = "kubernetes.io/hostname", "gpu-spawner/hostname"
    nodes = [
        node("karpenters", labels={theirs: "k", "karpenter.sh/nodepool": "gpu"}),
        node("in-a-group", labels={theirs: "g"}),
        node("copied", labels={theirs: "c", ours: "c"}),
        node("nameless"),
    ]
    assert dict(hostnames_to_copy(nodes, karpenter, cluster_autoscaler)) == changes
