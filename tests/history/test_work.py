"""What is observed of a wrapper, from manifests and the statuses that the dispatcher writes."""

from dataclasses import replace

import pytest

from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.dispatch import statuses
from gpu_spawner.formats.appwrapper.status import Controls, Status, moment
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.jobs import JOB_LABEL
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.formats.kueue.workload import WORKLOADS
from gpu_spawner.formats.snapshot import build_snapshot
from gpu_spawner.history.observations import Stop
from gpu_spawner.history.stops import Stops
from gpu_spawner.history.work import View
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.records import Progress, State
from tests.support import claims
from tests.support.manifests import GPU, job, model, pod, quota, wrapper
from tests.support.records import snapshot, workload

PRODUCT, SLICE, NOW = "nvidia.com/gpu.product", "nvidia.com/mig-1g.5gb", 1000


def machine(name, labels=None, gpus=4, **resources):
    return nodes.manifest(name, cpu="8", memory="32Gi", gpus=gpus, labels=labels, **resources)


T4 = machine("t4", model("T4") | {"pool": "cheap"})
NODES = T4, machine("l4", model("L4", 23034)), machine("a100", model("A100", 40960))


def observed(manifest, *others):
    files = Files(Document("test", one) for one in (manifest, *others))
    found = WRAPPERS.from_json(manifest)
    states = {Phase.WAITING: State.WAITING, Phase.ENDED: State.FAILED}
    progress = Progress(states.get(found.workload.phase, State.RUNNING), found.status.reason)
    work = Submission(None, WRAPPERS.resource, found.meta, found.workload, progress, found)
    return View(build_snapshot(files), (), ()).observe(work, NOW)


def asking(annotations=None, **spec):
    return wrapper("work", pod("work", 1, **spec), annotations=annotations)


def affinity(key, operator, *values):
    term = {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"nodeAffinity": required}


LARGE = {"gpu-spawner/gpu-memory": "20Gi"}
REQUESTS = {
    "anything": (asking(), NODES, ""),
    "a selector that rules out no model": (asking(affinity=affinity("x", "NotIn", "y")), NODES, ""),
    "one model by its label": (asking(nodeSelector={PRODUCT: "L4"}), NODES, "L4"),
    "the only model there is": (asking(nodeSelector={PRODUCT: "T4"}), [T4], "T4"),
    "a model that no node has": (asking(nodeSelector={PRODUCT: "H100"}), NODES, "H100"),
    "a site's own label": (asking(nodeSelector={"pool": "cheap"}), NODES, "T4"),
    "either of two": (asking(affinity=affinity(PRODUCT, "In", "T4", "L4")), NODES, "L4|T4"),
    "all but one": (asking(affinity=affinity(PRODUCT, "NotIn", "T4")), NODES, "A100|L4"),
    "the annotation": (asking({"gpu-spawner/gpu-model": "T4,H100"}), NODES, "T4|H100"),
    "a least memory, as the hub writes it": (
        asking(LARGE, affinity=affinity(PRODUCT, "In", "A100", "L4")),
        NODES,
        "",
    ),
    "a least memory and a model": (asking(LARGE, nodeSelector={PRODUCT: "L4"}), NODES, "L4"),
}


@pytest.mark.parametrize(("manifest", "cluster", "models"), REQUESTS.values(), ids=REQUESTS)
def test_a_request_has_the_models_that_would_have_done(manifest, cluster, models):
    run = observed(manifest, *cluster).run
    is_large = manifest["metadata"]["annotations"] == LARGE
    assert (run.models, run.gpu_memory) == (models, 20 * 1024 * is_large)


@pytest.mark.parametrize("on_one_node", [False, True])
@pytest.mark.parametrize(
    ("selectors", "models"), [([], ""), ([f"{claims.PRODUCT} == 'NVIDIA L4'"], "NVIDIA-L4")]
)
def test_a_claim_has_the_models_of_the_devices_that_it_matches(on_one_node, selectors, models):
    cards = claims.card("l4", "NVIDIA L4", "23034Mi"), claims.card("t4", "Tesla T4", "15Gi")
    slices = [claims.listing("a", cards[0]), claims.listing("b", cards[1])]
    work = pod("work")
    work["spec"] = claims.claiming(work["spec"], "gpus")
    run = observed(
        wrapper("work", work),
        *(machine("a", gpus=0), machine("b", gpus=0), nodes.DEVICE_CLASS),
        *([claims.listing("a", *cards)] if on_one_node else slices),
        claims.template("gpus", claims.choice(1, *selectors)),
    ).run
    assert (run.gpus, run.models) == (1, models)


def test_a_request_has_all_else_that_sets_its_wait():
    slices = job("work", parallelism=3)
    slices["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"][SLICE] = 1
    limit = {"dispatchDuration": {"limit": 600}}
    manifest = wrapper(
        "work", slices, annotations={"gpu-spawner/spare": "true"}, priority=7, schedulingSpec=limit
    )
    run = observed(manifest, *NODES).run
    assert (run.resource, run.gpus, run.pods) == (SLICE, 3, 3)
    assert (run.priority, run.asked_time_limit, run.spare) == (7, 600, True)


RUNNING = Status(state="Running", canrun=True, placed=True, admittedat=moment(100))


def with_status(manifest, status):
    return manifest | {"status": status.to_json()}


def test_work_on_two_models_has_the_gpus_of_each_even_if_its_pods_were_never_seen():
    pods = [pod("a", 1, nodeSelector={PRODUCT: "T4"}), pod("b", 2, nodeSelector={PRODUCT: "L4"})]
    manifest = with_status(wrapper("work", *pods), RUNNING.but(gpumodel="L4,T4"))
    assert observed(manifest, *NODES).resource == "L4=2|T4=1"

    for one, node in zip(pods, ("t4", "l4"), strict=True):
        one["metadata"]["labels"] = {"appwrapper.mcad.ibm.com": "work"}
        one["spec"]["nodeName"] = node
    assert observed(manifest, *NODES, *pods).run.model == "L4=2|T4=1"
    assert observed(with_status(wrapper("work"), RUNNING), *NODES).resource == GPU


def preemptor(name, **labels):
    found = wrapper(name, team="speech", annotations={"gpu-spawner/user": "bo"})
    found["metadata"]["labels"] |= labels
    return found


PREEMPTORS = (
    *quota(4, {"vision": 2, "speech": 2}),
    preemptor("jupyter-bo", **{HUB_USER: "bo"}),
    preemptor("job-bo", **{HUB_USER: "bo", JOB_LABEL: "1"}),
    preemptor("train.v2"),
)
ENDINGS = [
    (Cause.RECLAIMED, "AppWrapper default/jupyter-bo", ("reclaimed", "notebook", "speech")),
    (Cause.RECLAIMED, "AppWrapper default/job-bo", ("reclaimed", "job", "speech")),
    (Cause.RECLAIMED, "AppWrapper default/train.v2", ("reclaimed", "wrapper", "speech")),
    (Cause.RECLAIMED, "AppWrapper default/gone", ("reclaimed", "work", "")),
    (Cause.RESERVED, "course.v2", ("reserved", "reservation", "course.v2")),
    (Cause.MAINTENANCE, "new-fans", ("maintenance", "maintenance", "new-fans")),
    (Cause.PREEMPTED, "AppWrapper default/job-bo needs its room", ("evicted", "job", "speech")),
    (Cause.PREEMPTED, "Pod hub/jupyter-cy needs its room", ("evicted", "work", "")),
    (Cause.PREEMPTED, "nothing else needs node t4", ("evicted", "", "")),
]


@pytest.mark.parametrize("requeue", ["true", "false"])
@pytest.mark.parametrize(("cause", "detail", "expected"), ENDINGS)
def test_a_status_says_when_a_run_was_warned_and_what_it_made_way_for(
    cause, detail, expected, requeue
):
    manifest = wrapper("work", annotations={"gpu-spawner/requeue": requeue})
    ending, (end, kind, name) = Ending(cause, 500, detail), expected
    status, stop = RUNNING, Stop(end, made_way_for=kind, made_way_for_name=name)

    def seen(status):
        return observed(with_status(manifest, status), *NODES, *PREEMPTORS)

    if cause is not Cause.PREEMPTED:
        status, stop = statuses.on_notice(status, ending, 440), replace(stop, warned=440)
        assert seen(status).stop == stop
        assert seen(statuses.reprieved(status, 450)).stop == Stop()
    status = statuses.ended(status, WRAPPERS.from_json(manifest), ending, 500)
    if requeue == "false":
        assert (seen(status).stop, seen(status).requeue) == (stop, None)
    else:
        again = status.but(state="Running", placed=True, admittedat=moment(800), reason="")
        assert seen(status).requeue == seen(again).requeue == replace(stop, at=500)
        assert seen(again).stop == Stop()


def test_a_budget_warns_before_it_stops_a_run():
    manifest, ending = wrapper("work"), Ending(Cause.OVER_BUDGET, 900, "grant")
    status = statuses.on_notice(RUNNING, ending, 300)
    status = statuses.ended(status, WRAPPERS.from_json(manifest), ending, 900)
    seen = observed(with_status(manifest, status))
    assert (seen.run.ending, seen.stop) == ("over-budget", Stop("over-budget", warned=300))


def test_a_time_limit_that_an_admin_cut_short_was_the_admins_stop():
    manifest, shortened = wrapper("work"), RUNNING.but(controls=Controls(shortened=True))
    status = statuses.ended(shortened, WRAPPERS.from_json(manifest), Ending(Cause.TIME_LIMIT), 500)
    assert observed(with_status(manifest, status)).stop == Stop("time-limit", stopped_by="admin")


def test_only_a_servers_user_is_warned_of_its_time_limit():
    limit = {"dispatchDuration": {"limit": 3600}}
    batch, server = (
        with_status(wrapper("work", annotations=one, schedulingSpec=limit), RUNNING)
        for one in ({}, {HUB_USER: "ada"})
    )
    assert (observed(batch).warning_due, observed(server).warning_due) == (0, 100 + 3000)


@pytest.mark.parametrize(
    ("uid", "expected"),
    [("ours", ("notebook", "speech")), ("theirs", ("work", "lab")), ("UNKNOWN", ("work", ""))],
)
def test_kueue_names_its_preemptor_by_a_uid(uid, expected):
    def queued(owner, *conditions):
        meta = {"name": owner, "labels": {"kueue.x-k8s.io/job-uid": owner}}
        fields = {"spec": {"queueName": "lab"}, "status": {"conditions": list(conditions)}}
        return WORKLOADS.from_json({"metadata": meta, **fields})

    message = f"Preempted to accommodate a workload (UID: 7a1f, JobUID: {uid}) due to reclamation"
    evicted = {"type": "Evicted", "status": "True", "reason": "Preempted", "message": message}
    labels = {HUB_USER: "bo", "kueue.x-k8s.io/queue-name": "speech"}
    ours = workload(gpus=1, uid="ours", labels=labels)
    stops = Stops(snapshot(), [ours], [queued("theirs")])
    stop = stops.under_kueue("reclaimed", queued("victim", evicted))
    assert (stop.made_way_for, stop.made_way_for_name) == expected
