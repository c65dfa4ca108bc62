from dataclasses import replace

import pytest

from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from tests.support.records import node, pool, snapshot

PRODUCT, GKE = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"
NAME, MEMORY = "karpenter.k8s.aws/instance-gpu-name", "karpenter.k8s.aws/instance-gpu-memory"
TYPE, AKS = "node.kubernetes.io/instance-type", "kubernetes.azure.com/agentpool"
ON_GKE = {PRODUCT: "X", GKE: "x-1"}


def labels_of(*labelled, flavors=(), **fields):
    return ModelLabels(snapshot(*(node(gpus=1, labels=one) for one in labelled), **fields), flavors)


def selector(labels, present=None):
    return labels.selector(labels.meant_by("X"), present or {})


@pytest.mark.parametrize(
    ("nodes", "chosen"),
    [
        ([ON_GKE], {GKE: "x-1"}),
        ([ON_GKE, {GKE: "x-1"}], {GKE: "x-1"}),
        (
            [{PRODUCT: "X", NAME: "x", MEMORY: "40"}, {PRODUCT: "Y", NAME: "x", MEMORY: "80"}],
            {NAME: "x", MEMORY: "40"},
        ),
        ([{PRODUCT: "X", AKS: "gpu", TYPE: "nc4"}], {TYPE: "nc4"}),
        ([{PRODUCT: "X", TYPE: "k3s"}], {PRODUCT: "X"}),
        ([ON_GKE, {PRODUCT: "X"}], {PRODUCT: "X"}),
        ([ON_GKE, {PRODUCT: "X-SHARED", GKE: "x-1"}], {PRODUCT: "X"}),
    ],
    ids=["GKE", "just booted", "two sizes", "AKS", "no cloud", "some elsewhere", "some shared"],
)
def test_a_model_is_selected_as_its_provisioner_knows_it_if_that_means_the_same_gpus(nodes, chosen):
    assert selector(labels_of(*nodes)) == chosen


def test_the_models_own_label_stays_where_a_site_relies_on_it():
    declared = pool(gpus=1, replicas=None)
    declared = replace(declared, shape=replace(declared.shape, labels=ON_GKE))
    assert selector(labels_of(pools=[declared])) == {PRODUCT: "X"}
    assert selector(labels_of(ON_GKE, flavors=[PRODUCT])) == {PRODUCT: "X"}
    assert selector(labels_of(ON_GKE), present={GKE: "y-1"}) == {PRODUCT: "X"}


def test_a_clouds_name_for_a_model_holds_after_discovery_unless_it_means_two():
    assert labels_of(ON_GKE).meant_by("x-1").id == "X"
    assert labels_of(ON_GKE, {PRODUCT: "Y", GKE: "x-1"}).meant_by("x-1") is None
