"""Verdicts on GPU nodes and pods as device plugins, clouds and people really write them."""

import json

import pytest

from gpu_spawner.demo.stand_ins import nodes
from tests.cli.test_simulate import run
from tests.support.manifests import GPU, job, settings, wrapper

AMD = "amd.com/gpu"
SLICE = "nvidia.com/mig-1g.5gb"
VENDORS = [GPU, SLICE, AMD, "gpu.intel.com/i915", "habana.ai/gaudi"]
MPS = {f"{GPU}.sharing-strategy": "mps"}
AWAY = "unhealthy or missing devices"


def node(resources, name="gpu", **fields):
    return nodes.manifest(name, resources=resources, **fields)


def asking(*resources, **fields):
    """A wrapped Job with one container for each of these."""
    containers = [{"name": f"c{n}", "resources": own} for n, own in enumerate(resources)]
    return wrapper("work", job("work", containers=containers, **fields))


def judged(*objects):
    result = run(list(objects), "-o", "json")
    assert result.exit_code == 0, result.output
    (row,) = json.loads(result.stdout)
    return f"{row['outcome']}: {row['message']}"


@pytest.mark.parametrize("resource", VENDORS)
def test_work_waits_for_a_node_whose_device_plugin_is_away(resource):
    found = judged(node({resource: 0}), asking({"limits": {resource: 2}}))
    assert found.startswith("waits-for-capacity")
    assert AWAY in found


@pytest.mark.parametrize(
    ("resources", "labels", "gpus", "words"),
    [
        ({GPU: 0}, {f"{GPU}.count": "2"}, 2, AWAY),
        ({GPU: 0}, {f"{GPU}.count": "2"}, 3, "never-fits"),
        ({GPU: 0}, {f"{GPU}.count": "16"}, 16, AWAY),
        ({GPU: 0}, {f"{GPU}.count": "many"}, 8, AWAY),
        ({GPU: 0}, {f"{GPU}.present": "false"}, 1, "no-gpus"),
        ({GPU: 0, SLICE: 7}, {}, 1, f"no node has {GPU}"),
        ({GPU: 0, SLICE: 0}, {f"{SLICE}.count": "7"}, 1, f"no node has {GPU}"),
        ({GPU: 0, AMD: 1}, {}, 1, AWAY),
        ({}, {f"{GPU}.count": "2"}, 1, "no-gpus"),
    ],
)
def test_a_node_says_which_gpus_will_be_back(resources, labels, gpus, words):
    assert words in judged(node(resources, labels=labels), asking({"limits": {GPU: gpus}}))


@pytest.mark.parametrize(("gpus", "outcome"), [(2, "starts"), (4, "never-fits")])
def test_a_node_that_does_not_say_is_taken_to_be_like_the_largest(gpus, outcome):
    found = judged(node({GPU: 0}), node({GPU: 2}, "other"), asking({"limits": {GPU: gpus}}))
    assert found.startswith(outcome)


def test_gpu_memory_alone_is_no_way_round_quota():
    assert judged(node({GPU: 2}), asking({"limits": {f"{GPU}mem": 3000}})).startswith("never-fits")


@pytest.mark.parametrize(
    ("key", "outcome"),
    [
        ("startup-taint.cluster-autoscaler.kubernetes.io/driver", "waits-for-capacity"),
        ("ignore-taint.cluster-autoscaler.kubernetes.io/cilium", "waits-for-capacity"),
        ("readiness.k8s.io/gpu-driver", "waits-for-capacity"),
        ("cni.istio.io/not-ready", "waits-for-capacity"),
        ("reserved", "never-fits"),
    ],
)
def test_work_waits_out_a_start_up_taint(key, outcome):
    tainted = node({GPU: 1}, taints=[{"key": key, "effect": "NoSchedule"}])
    assert judged(tainted, wrapper("work")).startswith(outcome)


@pytest.mark.parametrize("resource", VENDORS)
def test_the_taint_named_like_a_gpu_is_tolerated_only_by_those_that_ask_for_it(resource):
    tainted = node({resource: 1}, taints=[{"key": resource, "effect": "NoSchedule"}])
    assert judged(tainted, asking({"limits": {resource: 1}})).startswith("starts-now")
    assert judged(tainted, asking({"limits": {"cpu": 1}})).startswith("never-fits")


@pytest.mark.parametrize(("name", "outcome"), [("T4", "starts-now"), ("L4", "never-fits")])
def test_a_wrapped_pod_gets_the_tolerations_of_its_model(name, outcome):
    labels = {f"{GPU}.product": name}
    tainted = node({GPU: 1}, labels=labels, taints=[{"key": "spot", "effect": "NoSchedule"}])
    site = settings(tolerations="T4: [{key: spot, operator: Exists}]")
    work = asking({"limits": {GPU: 1}}, nodeSelector=labels)
    assert judged(tainted, site, work).startswith(outcome)


@pytest.mark.parametrize("resource", [GPU, AMD])
def test_what_hami_counts_itself_needs_no_node_to_list_it(resource):
    work = asking({"limits": {resource: 1, f"{resource}mem": 3000, f"{resource}cores": 30}})
    assert judged(node({resource: 20}), work).startswith("starts-now")


@pytest.mark.parametrize(
    ("labels", "counts", "words"),
    [
        (MPS, [3], "the GPU is shared"),
        ({"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"}, [2], "the GPU is shared"),
        (MPS, [1, 1], "starts-now"),
        # NVIDIA's plugin allows this unless it is told not to.
        ({f"{GPU}.sharing-strategy": "time-slicing"}, [3], "starts-now"),
    ],
)
def test_several_shares_are_refused_where_the_plugin_would_reject_them(labels, counts, words):
    work = asking(*({"limits": {GPU: count}} for count in counts))
    assert words in judged(node({GPU: 10}, labels=labels), work)


def test_shares_do_not_hide_how_many_whole_gpus_there_are():
    found = judged(node({GPU: 10}, labels=MPS), node({GPU: 2}, "whole"), wrapper("work", gpus=3))
    assert "(whole) has 2" in found


def test_two_kinds_of_gpu_in_one_pod_are_both_named():
    work = asking({"limits": {GPU: 1, AMD: 1}})
    assert f"{AMD} and {GPU}, and no node" in judged(node({GPU: 1}), node({AMD: 1}, "amd"), work)
    assert f"no node has {AMD}." in judged(node({GPU: 1}), work)


@pytest.mark.parametrize(
    ("resources", "words"),
    [
        ({"requests": {GPU: 6}, "limits": {GPU: 8}}, f".requests has 6 {GPU}, but the limit is 8"),
        ({"requests": {AMD: 8}}, f".limits has no {AMD}"),
        ({"requests": {"hugepages-2Mi": "2Mi"}}, ".limits has no hugepages-2Mi"),
        ({"requests": {"cpu": 2}, "limits": {"cpu": 1}}, ".requests has 2 cpu"),
    ],
)
def test_amounts_that_the_api_server_rejects_are_invalid(resources, words):
    found = judged(node({GPU: 8, AMD: 8}), asking(resources))
    assert found.startswith("invalid")
    assert f"spec.template.spec.containers[0].resources{words}" in found
