from dataclasses import replace

import pytest

from gpu_spawner.core.model.gpus import SHARED_LABEL, GpuNeed
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from tests.support.records import GPU, node, pool, snapshot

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


NODES = {
    "small": {AKS: "a", TYPE: "Standard_NC4as_T4_v3"},
    "large": {AKS: "b", TYPE: "Standard_NC64as_T4_v3"},
    "discovered": {PRODUCT: "Tesla-T4"},
    "sliced": {PRODUCT: "Tesla-T4-SHARED", AKS: "c", TYPE: "Standard_NC4as_T4_v3"},
    "overlisted": {PRODUCT: "Tesla-T4", SHARED_LABEL + GPU: "true"},
    "p4d": {NAME: "a100", MEMORY: "40960", TYPE: "p4d.24xlarge"},
    "p4de": {NAME: "a100", MEMORY: "81920", TYPE: "p4de.24xlarge"},
    "8gb": {PRODUCT: "RTX-3060", f"{GPU}.memory": "8192"},
    "12gb": {PRODUCT: "RTX-3060", f"{GPU}.memory": "12288"},
    "nameless": {f"{GPU}.memory": "49152"},
    "bare": {},
}


def among(*names):
    return ModelLabels(snapshot(*(node(name, gpus=1, labels=NODES[name]) for name in names)))


def matched(selector, names=NODES):
    """The nodes that kube-scheduler would match. It sees none of the labels that we add."""
    real = {n: {k: v for k, v in NODES[n].items() if not k.startswith(SHARED_LABEL)} for n in names}
    return {name for name in names if not selector or selector.matches(name, real[name])}


@pytest.mark.parametrize(
    ("need", "expected"),
    [
        (GpuNeed(("Tesla-T4",), whole=True), {"small", "large", "discovered"}),
        (GpuNeed(whole=True), NODES.keys() - {"sliced", "overlisted"}),
        (GpuNeed(memory=10 * 1024, never=("Tesla-T4",)), {"12gb", "nameless", "p4d", "p4de"}),
        (GpuNeed(memory=41 * 1024), {"nameless", "p4de"}),
        (GpuNeed(("a100",)), {"p4d", "p4de"}),
        (GpuNeed((GPU,)), {"small", "large", "nameless", "bare"}),
        (
            GpuNeed(never=("Tesla-T4", "a100", "RTX-3060", "Tesla-T4-SHARED")),
            {"nameless", "bare"},
        ),
    ],
)
def test_a_needs_selector_matches_just_the_nodes_that_meet_it(need, expected):
    assert {name for name in NODES if need.met_on(NODES[name], GPU)} == expected
    assert matched(among(*NODES).selector_for(need, GPU)) == expected


@pytest.mark.parametrize(
    ("name", "nodes", "expected"),
    [
        ("Tesla-T4", ["small", "p4d"], {"small"}),
        ("Tesla-T4", ["small", "large", "sliced", "bare"], {"small", "large"}),
        ("Tesla-T4", ["discovered", "overlisted"], {"discovered"}),
        ("Tesla-T4-shared", ["discovered", "overlisted"], {"overlisted"}),
        ("a100", ["p4d", "p4de"], {"p4d"}),
        ("a100", ["p4de", "bare"], {"p4de"}),
    ],
)
def test_a_server_gets_the_model_that_was_chosen_though_no_one_label_marks_it(
    name, nodes, expected
):
    labels = among(*nodes)
    model = labels.meant_by(name)
    selected = [n for n in nodes if labels.selector(model, {}).items() <= NODES[n].items()]
    assert matched(labels.affinity(model), selected) == expected


@pytest.mark.parametrize(("asked", "met"), [(24, True), (25, False)])
def test_a_card_that_is_yet_to_come_meets_the_size_that_it_is_sold_as(asked, met):
    selector = among().selector_for(GpuNeed(memory=asked * 1024), GPU)
    assert selector.matches("new", {NAME: "l4", MEMORY: "22888"}) is met
