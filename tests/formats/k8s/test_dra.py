"""What claims to devices are charged and where they fit, from manifests to verdicts."""

import pytest

from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, DRIVER, slice_manifest
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.snapshot import build_snapshot
from tests.support.claims import MEMORY, PRODUCT, choice, claim, claiming, template
from tests.support.manifests import GPU, job, pod, quota, settings, wrapper

CLUSTER = [
    DEVICE_CLASS,
    nodes.manifest("dra"),
    slice_manifest("dra", 4),
    nodes.manifest("old", gpus=2),
]


def fates(*manifests):
    """Each wrapper's outcome, and the GPUs that it is charged."""
    snapshot = build_snapshot(Files(Document("", one) for one in (*CLUSTER, *manifests)))
    verdicts = whole_pass(snapshot, 0).verdicts
    return [(verdicts[one.key].outcome, one.request.demand[GPU]) for one in snapshot.workloads]


def user(name="w", pods=1, **source):
    made = job(name, parallelism=pods)
    made["spec"]["template"]["spec"] = claiming(made["spec"]["template"]["spec"], **source)
    return made


@pytest.mark.parametrize(
    ("choices", "fate"),
    [
        ([choice(4)], ("starts-now", 4)),
        ([choice(5)], ("never-fits", 5)),
        ([choice(None)], ("starts-now", 4)),
        ([choice(1), choice(3)], ("unknown", 3)),
        ([choice(1, f"{PRODUCT} == 'NVIDIA L4'")], ("starts-now", 1)),
        ([choice(1, f"{MEMORY}.compareTo(quantity('40Gi')) >= 0")], ("never-fits", 1)),
        ([choice(2, f"{PRODUCT}.matches('L4')")], ("unknown", 2)),
        ([choice(2, f"{PRODUCT} == 'a' && {PRODUCT} == 'b' || true")], ("unknown", 2)),
    ],
)
def test_a_template_in_the_cluster_or_in_the_wrapper(choices, fate):
    asked = template("t", *choices)
    assert fates(asked, wrapper("w", user(template="t"))) == [fate]
    assert fates(wrapper("w", asked, user(template="t"))) == [fate]


def test_limits_and_claims_keep_to_their_own_nodes_and_share_one_quota():
    claims = wrapper("w", template("t", choice(4)), user(template="t"), team="a")
    assert fates(wrapper("limits", gpus=3)) == [("never-fits", 3)]
    both = fates(*quota(5, {"a": 5}), claims, wrapper("x", gpus=2, team="a"))
    assert both == [("starts-now", 4), ("waits-for-quota", 2)]


def test_a_shared_claim_is_charged_once():
    assert fates(claim("c", choice(2)), wrapper("w", user(pods=3, claim="c")))[0][1] == 2
    assert fates(template("t", choice(1)), wrapper("w", user(pods=3, template="t")))[0][1] == 3


@pytest.mark.parametrize("present", [[], [template("t", choice(of="missing"))]])
def test_what_cannot_be_counted_is_not_admitted(present):
    manifests = (*CLUSTER, *present, wrapper("w", user(template="t")))
    line = whole_pass(build_snapshot(Files(Document("", one) for one in manifests)), 0)
    assert not line.admitted
    assert not line.verdicts["default/w"].outcome.refused


def test_only_the_newest_generation_and_unallocated_devices_are_room():
    work = wrapper("w", template("t", choice(4)), user(template="t"))
    assert fates(slice_manifest("dra", 2, generation=2), work) == [("never-fits", 4)]
    results = [{"driver": DRIVER, "pool": "dra", "device": "gpu-0"}]
    taken = claim("c", choice()) | {"status": {"allocation": {"devices": {"results": results}}}}
    holder = pod("holder", nodeName="dra", priority=-10)
    holder["spec"] = claiming(holder["spec"], claim="c")
    assert fates(taken, holder, work) == [("waits-for-capacity", 4)]


def test_a_sites_own_class_is_charged_by_its_devices_or_by_the_setting():
    own = DEVICE_CLASS | {"metadata": {"name": "own"}}
    work = wrapper("w", template("t", choice(2, of="own")), user(template="t"))
    assert fates(own, work) == [("starts-now", 2)]
    other = own | {"spec": {"selectors": [{"cel": {"expression": "device.driver == 'x.io'"}}]}}
    assert fates(other, work) == [("starts-now", 0)]
    assert fates(other, settings(deviceClasses=f"{{own: {GPU}}}"), work) == [("unknown", 2)]


@pytest.mark.parametrize(
    ("selector", "fate"),
    [
        (f"{PRODUCT} == 'NVIDIA H100'", ("unknown", 0)),
        ("device.driver.startsWith('gpu.')", ("unknown", 2)),
        ("device.driver.startsWith('net.')", ("starts-now", 0)),
    ],
)
def test_a_class_that_may_be_of_gpus_does_not_start_uncharged(selector, fate):
    spec = {"selectors": [{"cel": {"expression": selector}}]}
    own = DEVICE_CLASS | {"metadata": {"name": "own"}, "spec": spec}
    work = wrapper("w", template("t", choice(2, of="own")), user(template="t"))
    assert fates(own, work) == [fate]


@pytest.mark.parametrize("count", [4, None])
def test_a_pool_that_is_half_published_keeps_its_last_size(count):
    half = slice_manifest("dra", 2, generation=2)
    half["spec"]["pool"]["resourceSliceCount"] = 2
    work = wrapper("w", template("t", choice(count)), user(template="t"))
    assert fates(half, work) == [("starts-now", 4)]


def test_claims_hold_nothing_up_on_a_cluster_without_the_api():
    class Older(Files):
        def absent(self, kind):
            return kind.resource.kind == "DeviceClass"

    manifests = (nodes.manifest("old", gpus=2), wrapper("w", user(template="network-card")))
    assert whole_pass(build_snapshot(Older(Document("", one) for one in manifests)), 0).admitted


@pytest.mark.parametrize(("count", "outcome"), [(4, "starts-now"), (8, "unknown")])
def test_work_waits_for_a_busy_node_whose_driver_is_restarting(count, outcome):
    results = [{"driver": DRIVER, "pool": "large", "device": "gpu-0"}]
    taken = claim("c", choice()) | {"status": {"allocation": {"devices": {"results": results}}}}
    work = wrapper("w", template("t", choice(count)), user(template="t"))
    assert fates(nodes.manifest("large"), taken, work) == [(outcome, count)]
