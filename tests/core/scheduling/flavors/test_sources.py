"""Work that is written with a limit starts on a device plugin's GPUs or on a DRA driver's."""

from dataclasses import replace

import pytest

from gpu_spawner.core.scheduling.queries.explain import node_by_node
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, DRIVER, slice_manifest
from gpu_spawner.formats.appwrapper.status import Terms
from gpu_spawner.formats.appwrapper.wrapper import GPU_MEMORY, GPU_MODEL, WRAPPERS
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.k8s.dra_claims import gpu_sources
from gpu_spawner.formats.snapshot import build_snapshot
from tests.simulation.scenario import HOUR, Machine, Team, Window, Work
from tests.simulation.world import BEGINNING
from tests.support.claims import choice, claim
from tests.support.manifests import GPU, deployment, job, model, pod, pod_spec, subtree, wrapper
from tests.support.stepped import Stepped

PLUGIN = [nodes.manifest("t4", gpus=2, labels=model("Tesla-T4"))]
DRA = [DEVICE_CLASS, nodes.manifest("l4"), slice_manifest("l4", 2)]
T4S_IN_USE = pod("other", 2, nodeName="t4")
BY_LIMIT, BY_CLAIM = ("limit", "t4"), ("claim", "l4")


def snapshot_of(*manifests, **fields):
    return replace(build_snapshot(Files(Document("", one) for one in manifests)), **fields)


def fates(*manifests, **fields):
    """The source and node of each wrapper that starts now, and the outcome of any other."""
    line = whole_pass(snapshot_of(*manifests, **fields), 0)
    assert not line.errors
    return [
        ("claim" if line.flavors[key].by_claim else "limit", spots[0].node)
        if verdict.outcome == "starts-now" and (spots := line.allocations.by_key[key].spots)
        else verdict.outcome
        for key, verdict in line.verdicts.items()
    ]


def selecting(name):
    return {"nodeSelector": {"nvidia.com/gpu.product": name}}


def holding(node, count):
    results = [{"driver": DRIVER, "pool": node, "device": f"gpu-{n}"} for n in range(count)]
    return claim("held", choice(count)) | {
        "status": {"allocation": {"devices": {"results": results}}}
    }


@pytest.mark.parametrize("annotations", [{}, {GPU_MODEL: "Tesla-T4,NVIDIA-L4"}])
@pytest.mark.parametrize(
    ("busy", "fate"),
    [
        ([T4S_IN_USE], BY_CLAIM),
        ([holding("l4", 2)], BY_LIMIT),
        ([T4S_IN_USE, holding("l4", 2)], "waits-for-capacity"),
    ],
)
def test_it_starts_on_whichever_is_free(annotations, busy, fate):
    assert fates(*PLUGIN, *DRA, *busy, wrapper("w", annotations=annotations)) == [fate]


@pytest.mark.parametrize(
    ("work", "fate"),
    [
        (wrapper("w", pod("w", 1, **selecting("Tesla-T4"))), "waits-for-capacity"),
        (wrapper("w", pod("w", 1, **selecting("NVIDIA-L4"))), BY_CLAIM),
        (wrapper("w", pod("w", 1, **selecting("A100"))), "never-fits"),
        (wrapper("w", annotations={GPU_MODEL: "Tesla-T4"}), "waits-for-capacity"),
        (wrapper("w", annotations={GPU_MEMORY: "20Gi"}), BY_CLAIM),
        (wrapper("w", annotations={GPU_MEMORY: "40Gi"}), "never-fits"),
        (wrapper("w", job("w", 1, parallelism=2)), BY_CLAIM),
        (wrapper("w", deployment("w", 2)), BY_CLAIM),
        (wrapper("w", pod("w", 1, schedulerName="jupyterhub-user-scheduler")), BY_CLAIM),
        (wrapper("w", job("w", 1, parallelism=3)), "never-fits"),
    ],
)
def test_a_claim_gets_only_what_was_asked_for(work, fate):
    assert fates(*PLUGIN, *DRA, T4S_IN_USE, work) == [fate]


def test_the_model_that_a_pod_selects_may_be_on_nodes_of_both_kinds():
    t4s = [DEVICE_CLASS, nodes.manifest("l4"), slice_manifest("l4", 2, "Tesla T4")]
    work = (wrapper(name, pod(name, 2, **selecting("Tesla-T4"))) for name in "abc")
    assert set(fates(*PLUGIN, *t4s, *work)) == {BY_LIMIT, BY_CLAIM, "waits-for-capacity"}


def test_a_refusal_counts_the_largest_machine_of_either_kind():
    cluster = snapshot_of(*PLUGIN, *DRA[:2], slice_manifest("l4", 4), wrapper("w", gpus=5))
    verdict = whole_pass(cluster, 0).verdicts["default/w"]
    assert (verdict.outcome, verdict.obstacle.available) == ("never-fits", 4)


def test_both_kinds_of_node_are_explained_as_usable():
    cluster = snapshot_of(*PLUGIN, *DRA, wrapper("w"))
    assert node_by_node(ClusterState(cluster), cluster.workloads[0]) == {"l4": None, "t4": None}


def with_hami():
    made = pod("w", 1)
    made["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumem"] = 3000
    return made


@pytest.mark.parametrize(
    "item",
    [
        pod("w", 1, schedulerName="volcano"),
        pod("w", 1, initContainers=pod_spec(1)["containers"]),
        with_hami(),
        job("w", 1) | {"apiVersion": "example.com/v1"},
    ],
)
def test_a_limit_stays_where_a_claim_would_not_mean_the_same(item):
    work = wrapper("w", item)
    cluster = snapshot_of(*PLUGIN, *DRA, work)
    assert not ClusterState(cluster).shape_of(cluster.workloads[0]).flavors


def test_a_claim_is_no_way_round_a_resource_quota():
    hard = {"hard": {f"requests.{GPU}": "2"}}
    cap = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus"}}
    cluster = (*PLUGIN, *DRA, T4S_IN_USE, cap | {"spec": hard, "status": hard})
    assert fates(*cluster, wrapper("w")) == ["waits-for-capacity"]


def test_a_back_end_that_creates_pods_as_written_is_predicted_so():
    cluster = (*PLUGIN, *DRA, T4S_IN_USE, wrapper("w"))
    assert fates(*cluster, chooses_source=False) == ["waits-for-capacity"]


@pytest.mark.parametrize(("limited", "first"), [("Tesla-T4", BY_CLAIM), ("NVIDIA-L4", BY_LIMIT)])
def test_a_quota_by_model_holds_for_both_sources(limited, first):
    amounts = {GPU: 4, f"gpu-model/{limited}": 1}
    tree = subtree("root", {"root": 4}), subtree("teams", {"a": amounts}, "root", hard=["a"])
    work = wrapper("a", gpus=2, team="a"), wrapper("b", team="a"), wrapper("c", team="a")
    started, other, last = fates(*PLUGIN, *DRA, *tree, *work)
    assert (started, {started, other}) == (first, {BY_CLAIM, BY_LIMIT})
    assert last.waits


def test_a_claim_whose_room_is_unseen_is_the_last_resort():
    unread = {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}' && unknown()"}}]}
    unsure = [DEVICE_CLASS | {"spec": unread}, *DRA[1:]]
    assert fates(*PLUGIN, *unsure, T4S_IN_USE, wrapper("w")) == ["waits-for-capacity"]
    assert fates(*unsure, wrapper("w")) == ["unknown"]


def test_work_waits_while_the_only_driver_restarts_and_starts_once_it_is_back():
    rest = (*DRA[:2], holding("l4", 1), wrapper("w"))
    away = ClusterState(snapshot_of(*rest))
    line = Line(away, 0).finish()
    assert not line.admitted
    assert not line.verdicts["default/w"].outcome.refused
    assert Line(away.after(snapshot_of(*rest, DRA[2]), Changes()), 0).decide().admitted


def test_the_claim_is_stored_with_the_admission():
    work = wrapper("w", pod("w", 2, **selecting("NVIDIA-L4")))
    cluster = snapshot_of(*PLUGIN, *DRA, work)
    given = whole_pass(cluster, 0).flavors["default/w"].applied_to(cluster.workloads[0], cluster)
    status = WRAPPERS.from_json(work).status.but(terms=Terms.of(given, 0))
    [pods] = WRAPPERS.from_json(work | {"status": status.to_json()}).workload.request.pod_sets
    assert given.request.demand == cluster.workloads[0].request.demand
    assert (pods.claim.device_class, pods.claim.count) == (DRIVER, 2)
    assert [value for _, value in pods.claim.facts] == ["NVIDIA L4"]
    assert pods.as_written.limits[GPU] == 2


@pytest.mark.parametrize(("present", "by_claim"), [(DRA, True), ([*PLUGIN, *DRA], False)])
def test_a_tie_at_submission_goes_to_a_source_that_some_node_has(present, by_claim):
    first, _ = gpu_sources(pod_spec(1), snapshot_of(*present))
    assert bool(first.claim) == by_claim


T4, L4 = Machine("T4", 1), Machine("L4", 1, dra=True)


def node_of(one):
    return one.pods[0].node


@pytest.mark.parametrize("kind", ["batch", "server", "meanwhile"])
@pytest.mark.parametrize(("hours", "node"), [((1, 3), "n0"), ((3, 1), "n1")])
def test_work_that_waits_gets_whichever_comes_free_first(kind, hours, node):
    holders = (
        Work(model=one.model, limit=n * HOUR, runs=9 * HOUR)
        for one, n in zip((T4, L4), hours, strict=True)
    )
    world = Stepped(T4, L4, work=(*holders, Work(at=60, kind=kind))).until(120)
    estimate = whole_pass(world.snapshot(), world.now).estimates["hub/w2"]
    assert HOUR <= estimate.at - BEGINNING < 1.1 * HOUR
    world.restart(0)
    assert node_of(world.until(1.2 * HOUR)["w2"]) == node


def test_a_reservation_of_one_source_leaves_the_other():
    window = Window(HOUR, model="T4")
    world = Stepped(T4, L4, windows=(window,), work=(Work(limit=3 * HOUR),)).until(60)
    assert node_of(world["w0"]) == "n1"


def test_a_team_reclaims_its_guarantee_from_either_source():
    work = Work(team="course", model="T4"), Work(model="L4"), Work(at=60, team="speech")
    teams = Team("course", 1), Team("lab", 0), Team("speech", 1)
    world = Stepped(T4, L4, work=work, teams=teams, root=2, reclaim=True).until(600)
    assert node_of(world["w2"]) == "n1"


@pytest.mark.parametrize(("busy", "goes_back"), [([], True), ([holding("l4", 2)], False)])
def test_work_at_the_scheduler_goes_back_for_a_free_gpu_of_the_other_source(busy, goes_back):
    work = wrapper("w")
    waiting = WRAPPERS.from_json(work)
    status = waiting.status.but(
        state="Running", canrun=True, released=True, terms=Terms.of(waiting.workload, 0)
    )
    work |= {"status": status.to_json()}
    line = whole_pass(snapshot_of(*PLUGIN, *DRA, T4S_IN_USE, *busy, work, autoscaler=True), 0)
    assert bool(line.to_requeue) == goes_back
