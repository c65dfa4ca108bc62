"""What claims to devices are charged and where they fit, from manifests to verdicts."""

import pytest

from gpu_spawner.core.messages.admins import explain
from gpu_spawner.core.model.dra import ClaimUse
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import Phase, PodSet, Request, Workload
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, DRIVER, slice_manifest
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.snapshot import build_snapshot
from tests.support.claims import (
    MEMORY,
    MIG,
    MIG_CLASS,
    PRODUCT,
    PROFILE,
    allocated,
    card,
    choice,
    claim,
    claiming,
    dynamic_mig,
    listing,
    mig,
    template,
)
from tests.support.manifests import GPU, job, model, pod, quota, settings, wrapper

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
        ([choice(2, f"{PRODUCT}.matches('L4')")], ("starts-now", 2)),
        ([choice(2, f"{PRODUCT} == 'a' && {PRODUCT} == 'b' || true")], ("starts-now", 2)),
        ([choice(2, f"{PROFILE} == 'which a whole card lacks'")], ("unknown", 2)),
        ([choice(5), choice(6)], ("never-fits", 6)),
        ([choice(5, tolerations=[{"operator": "Exists"}])], ("never-fits", 5)),
    ],
)
def test_a_template_in_the_cluster_or_in_the_wrapper(choices, fate):
    asked = template("t", *choices)
    assert fates(asked, wrapper("w", user(template="t"))) == [fate]
    assert fates(wrapper("w", asked, user(template="t"))) == [fate]


def test_limits_and_claims_keep_to_their_own_nodes_and_share_one_quota():
    claims = wrapper("w", template("t", choice(4)), user(template="t"), team="a")
    assert fates(wrapper("limits", pod("limits", 3, schedulerName="other"))) == [("never-fits", 3)]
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
        ("device.driver.startsWith('gpu.')", ("starts-now", 2)),
        ("device.driver.startsWith('gpu.') && device.unheardOf", ("unknown", 2)),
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


def line_of(*manifests):
    documents = (Document("", one) for one in (DEVICE_CLASS, MIG_CLASS, *manifests))
    line = whole_pass(build_snapshot(Files(documents)), 0)
    assert Line(line.state, 0).decide().admitted == line.admitted
    return line


def outcomes(*manifests):
    return [verdict.outcome for _, verdict in sorted(line_of(*manifests).verdicts.items())]


def asking(name, *choices, pods=1, team=None, **wishes):
    annotations = {f"gpu-spawner/gpu-{key}": value for key, value in wishes.items()}
    items = template(name, *choices), user(name, pods, template=name)
    return wrapper(name, *items, team=team, annotations=annotations)


def charges(line):
    """The GPUs that each admitted workload is charged."""
    held = (line.allocations.by_key[one.key].charge for one in line.admitted)
    return [line.state.snapshot.settings.gpus(charge) for charge in held]


SMALL, MEDIUM, LARGE = (f"nvidia.com/mig-{one}" for one in ("1g.5gb", "2g.10gb", "3g.20gb"))
SIZES = {LARGE: 1, MEDIUM: 1, SMALL: 2}
CUT = [
    nodes.manifest("a100"),
    listing(
        "a100", mig("a", "3g.20gb"), mig("b", "2g.10gb"), mig("c", "1g.5gb"), mig("d", "1g.5gb")
    ),
]
ANY_SLICE = choice(of=MIG)


def test_a_claim_to_any_slice_is_charged_the_one_that_it_is_held_to():
    work = [asking(f"w{index}", ANY_SLICE, team="a") for index in range(5)]
    line = line_of(*CUT, *quota(SIZES, {"a": SIZES}, hard="a"), *work)
    assert sorted(name for one in charges(line) for name in one) == [SMALL, SMALL, MEDIUM, LARGE]
    assert line.verdicts["default/w4"].outcome == "waits-for-quota"


def test_a_claim_to_any_slice_gets_only_sizes_that_its_team_may_have():
    limits = quota(SIZES, {"a": {LARGE: 0, MEDIUM: 1, SMALL: 0}}, hard="a")
    line = line_of(*CUT, *limits, *(asking(name, ANY_SLICE, team="a") for name in "vw"))
    assert charges(line) == [{MEDIUM: 1}]
    assert line.verdicts["default/w"].outcome == "waits-for-quota"


@pytest.mark.parametrize(
    ("work", "outcome", "charged"),
    [
        (asking("w", choice(2, of=MIG)), "starts-now", [{SMALL: 2}]),
        (asking("w", ANY_SLICE, pods=2), "starts-now", [{SMALL: 2}]),
        (asking("w", ANY_SLICE, memory="15Gi"), "starts-now", [{LARGE: 1}]),
        (asking("w", choice(3, of=MIG)), "unknown", [SIZES]),
        (asking("w", ANY_SLICE, pods=4), "unknown", [SIZES]),
        (asking("w", choice(5, of=MIG)), "never-fits", []),
    ],
)
def test_slices_of_several_sizes_are_charged_no_more_than_there_are(work, outcome, charged):
    line = line_of(*CUT, work)
    assert (line.verdicts["default/w"].outcome, charges(line)) == (outcome, charged)


def test_a_pod_that_exists_is_charged_the_slices_that_it_could_get_and_then_the_one_it_got():
    def charged(*others, **changes):
        claims = line_of(*CUT, template("t", ANY_SLICE), *others).state.snapshot.claims
        uses = (ClaimUse("own", "t"),)
        assert claims.need("default", uses).devices == {LARGE: 1}
        request = Request((PodSet(Resources(), device_claims=uses),), **changes)
        phase = Phase.RUNNING if changes else Phase.WAITING
        return claims.counted(Workload("default", "w", request, phase=phase, exists=True))

    each = Resources(dict.fromkeys(SIZES, 1))
    assert charged().request.demand == each
    assert charged(allocated("other", "a100", "a")).request.demand == {MEDIUM: 1, SMALL: 1}
    own = claim("own", ANY_SLICE) | {"status": allocated("own", "a100", "b")["status"]}
    assert charged(own, demand=each).request.demand == {MEDIUM: 1}


WHOLE, HALF, SEVENTH = (
    choice(),
    *(choice(1, f"{PROFILE} == '{one}'", of=MIG) for one in ("3g.20gb", "1g.5gb")),
)
STARTS, WAITS, NEVER = "starts-now", "waits-for-capacity", "never-fits"


@pytest.mark.parametrize(
    ("cards", "taken", "asked", "expected"),
    [
        (1, ["gpu-0-3g-0"], [WHOLE, HALF, HALF], [WAITS, STARTS, WAITS]),
        (1, ["gpu-0"], [SEVENTH, ANY_SLICE], [WAITS, WAITS]),
        (1, [], [WHOLE, SEVENTH], [STARTS, WAITS]),
        (1, [], [SEVENTH, WHOLE], [STARTS, WAITS]),
        (1, [], [HALF, HALF, SEVENTH], [STARTS, STARTS, WAITS]),
        (1, [], [SEVENTH] * 8, [STARTS] * 7 + [WAITS]),
        (1, [], [choice(2)], [NEVER]),
        # Most of the card is free, but a small slice is in the way in each half.
        (1, ["gpu-0-1g-0", "gpu-0-1g-4"], [HALF, SEVENTH], [WAITS, STARTS]),
        (2, ["gpu-0-1g-0", "gpu-1-1g-0"], [WHOLE], [WAITS]),
        (2, ["gpu-0-1g-0", "gpu-0-1g-1"], [WHOLE, WHOLE], [STARTS, WAITS]),
    ],
)
def test_a_card_and_its_slices_share_counters(cards, taken, asked, expected):
    cluster = nodes.manifest("n"), dynamic_mig("n", cards), settings(keepRoomAfter="1h")
    claims = (allocated(device, "n", device) for device in taken)
    work = (asking(f"w{index}", one) for index, one in enumerate(asked))
    assert outcomes(*cluster, *claims, *work) == expected


def test_counters_may_be_in_a_slice_of_their_own_which_may_be_late():
    devices = dynamic_mig("n")
    devices["spec"]["pool"]["resourceSliceCount"] = 2
    shared = devices["spec"].pop("sharedCounters")
    counters = listing("n", sharedCounters=shared, pool=devices["spec"]["pool"])
    counters["metadata"] = {"name": "counters"}
    rest = nodes.manifest("n"), allocated("c", "n", "gpu-0-1g-0"), asking("w", WHOLE)
    assert outcomes(devices, counters, *rest) == [WAITS]
    assert outcomes(devices, *rest) == ["unknown"]


A6000, T4 = "NVIDIA-RTX-A6000", "Tesla-T4"
MIXED = listing("n", card("small", "Tesla T4", "15Gi"), card("large", "NVIDIA RTX A6000", "48Gi"))
OVER_40 = choice(1, f"{MEMORY}.isGreaterThan(quantity('40Gi'))")


@pytest.mark.parametrize("labels", [{}, model(A6000, 49140), model(T4, 15360)])
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ([asking(name, WHOLE, memory="40Gi") for name in "ab"], [STARTS, WAITS]),
        ([asking(name, WHOLE, model=T4) for name in "ab"], [STARTS, WAITS]),
        ([asking("a", OVER_40), asking("b", OVER_40), asking("c", WHOLE)], [STARTS, WAITS, STARTS]),
        ([asking("a", WHOLE), asking("b", OVER_40)], [STARTS, STARTS]),
        ([allocated("c", "n", "large"), asking("a", OVER_40)], [WAITS]),
        ([allocated("c", "n", "small"), asking("a", OVER_40)], [STARTS]),
        ([asking("a", choice(2))], [STARTS]),
        ([asking("a", choice(2), memory="10Gi")], [STARTS]),
        ([asking("a", choice(2), memory="40Gi")], [NEVER]),
        ([asking("a", WHOLE, memory="80Gi")], [NEVER]),
        ([wrapper(n, annotations={"gpu-spawner/gpu-model": T4}) for n in "ab"], [STARTS, WAITS]),
    ],
)
def test_two_models_on_a_node_are_counted_apart_whatever_its_labels_say(labels, work, expected):
    assert outcomes(nodes.manifest("n", labels=labels), MIXED, *work) == expected


def test_each_model_of_a_node_is_offered_and_has_its_own_quota():
    cluster = nodes.manifest("n", labels=model(A6000, 49140)), MIXED
    offered = availability(line_of(*cluster, allocated("c", "n", "large")).allocations)
    assert [(one.model.id, one.total, one.free) for one in offered] == [(T4, 1, 1), (A6000, 1, 0)]
    limits = quota({GPU: 2, f"gpu-model/{A6000}": 1}, {"a": {GPU: 2, f"gpu-model/{A6000}": 0}}, "a")
    first, second = outcomes(*cluster, *limits, *(asking(n, WHOLE, team="a") for n in "vw"))
    assert first == STARTS
    assert second.waits


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (asking("w", choice(1, f"{MEMORY}.isLessThan(quantity('1Gi'))")), "isLessThan(quantity("),
        (asking("w", choice(2), memory="40Gi"), "beside other models"),
        (asking("w", WHOLE, memory="80Gi"), f"one of: {A6000} (48 GB), {T4}"),
    ],
)
def test_a_refusal_names_what_no_device_meets(work, words):
    said = explain(line_of(nodes.manifest("n"), MIXED, work).verdicts["default/w"])
    assert words in said
    assert "nodeSelector" not in said


def test_a_claim_is_not_refused_for_devices_that_may_be_about_to_be_listed():
    cluster = nodes.manifest("t4"), slice_manifest("t4", 2, "Tesla T4", "15Gi")
    work = asking("w", OVER_40)
    assert outcomes(*cluster, work) == [NEVER]
    restarting = line_of(*cluster, nodes.manifest("n", labels={f"{GPU}.present": "true"}), work)
    assert not restarting.admitted
    assert 'node "n" has GPUs but no ResourceSlice' in explain(restarting.verdicts["default/w"])
    graphics = nodes.manifest("n", labels={"intel.feature.node.kubernetes.io/gpu": "true"})
    assert "has GPUs but" not in explain(line_of(*cluster, graphics, work).verdicts["default/w"])
    shape = {"cpu": 8, "memory": "32Gi", GPU: 1}
    pools = str([{"name": "large", "maxNodes": 2, "labels": {"a": "b"}, "resources": shape}])
    assert line_of(*cluster, settings(pools=pools, poolsComplete="true"), work).admitted
