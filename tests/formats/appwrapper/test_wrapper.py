import pytest

from gpu_spawner.core.model.workload import Phase
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from tests.support.manifests import GPU, config_map, deployment, job, pod, pod_spec, wrapper


def read(*objects, declared=None, status=None, **spec):
    manifest = wrapper("w", *objects, **spec) | {"status": status}
    manifest["spec"]["resources"]["GenericItems"][0]["custompodresources"] = declared
    return WRAPPERS.from_json(manifest).workload


def with_spec(manifest, **fields):
    return manifest | {"spec": manifest["spec"] | fields}


CRON_JOB = job("c") | {"kind": "CronJob", "spec": {"jobTemplate": {"spec": job("c", 1, 3)["spec"]}}}


@pytest.mark.parametrize(
    ("objects", "gpus"),
    [
        pytest.param([pod("p", 2), job("j", 1), config_map("c")], 3, id="items add up"),
        pytest.param([deployment("d", 2, replicas=3)], 6, id="replicas"),
        pytest.param([deployment("d", 2, replicas=None)], 2, id="blank replicas"),
        pytest.param([job("j", 1, parallelism=3, completions=50_000)], 3, id="parallelism"),
        pytest.param([job("j", 1, parallelism=3, completions=2)], 2, id="fewer completions"),
        pytest.param([CRON_JOB], 3, id="a Job inside another kind"),
        pytest.param([with_spec(deployment("d", 2, 3), **pod_spec())], 6, id="a stray pod spec"),
    ],
)
def test_demand_counts_every_pod_that_runs_at_once(objects, gpus):
    assert read(*objects).request.demand[GPU] == gpus


@pytest.mark.parametrize(
    ("declared", "gpus"),
    [
        pytest.param({"replicas": 1, "requests": {GPU: 1}}, 4, id="understated"),
        pytest.param({"replicas": 0, "requests": {GPU: 9}}, 4, id="no replicas"),
        pytest.param({"replicas": 2, "requests": {GPU: 3}}, 6, id="overstated"),
        pytest.param({"replicas": None, "requests": {GPU: 5}}, 5, id="blank replicas"),
        pytest.param({"requests": {GPU: 0}, "limits": {GPU: 5}}, 5, id="zero means the limit"),
    ],
)
def test_demand_is_the_larger_of_what_is_declared_and_the_templates(declared, gpus):
    demand = read(deployment("d", 2, replicas=2), declared=[declared]).request.demand
    assert (demand[GPU], demand["cpu"]) == (gpus, 200)


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([pod("p"), pod("p")], "Pod/p is listed twice"),
        ([pod("")], "metadata.name is missing"),
        ([pod("p", memory="1GB")], '"1GB" is not a quantity'),
        ([deployment("d", replicas=-1)], "spec.replicas: -1 is out of range"),
        ([job("j", completions=-1)], "spec.completions: -1 is out of range"),
        (
            [with_spec(job("j"), template={"metadata": "x", "spec": pod_spec()})],
            "template.metadata",
        ),
        (
            [with_spec(job("j"), template={"metadata": {"labels": ["x"]}, "spec": pod_spec()})],
            "template.metadata.labels",
        ),
    ],
)
def test_a_malformed_wrapper_carries_a_fault_that_names_the_field(objects, words):
    assert words in read(*objects).request.fault


@pytest.mark.parametrize(
    ("status", "phase"),
    [
        (None, Phase.WAITING),
        ({"state": "Pending"}, Phase.WAITING),
        ({"state": "Pending", "canrun": True}, Phase.STARTING),
        ({"state": "RunningHoldCompletion"}, Phase.STARTING),
        ({"state": "Completed", "canrun": True}, Phase.ENDED),
        ({"state": "Failed"}, Phase.ENDED),
    ],
)
def test_the_phase_comes_from_the_status(status, phase):
    assert read(status=status).phase is phase


@pytest.mark.parametrize("edited", [pod("p", 1), pod("p", memory="lots")])
def test_editing_admitted_work_does_not_lower_its_charge(edited):
    assert read(edited, status={"state": "Running", "charged": {GPU: 4}}).request.demand[GPU] == 4


def test_scheduling_settings_are_read():
    scheduling = {"minAvailable": 2, "dispatchDuration": {"limit": 60}}
    work = read(priority=5, schedulingSpec=scheduling, status={"numberOfRequeueings": 2})
    assert (work.request.priority, work.request.min_available, work.request.time_limit) == (
        5,
        2,
        60,
    )
    assert work.request.start_within == 4 * 300


def test_marks_reach_the_object_and_its_pods_and_override_their_own():
    manifest = deployment("d")
    pod_templates.mark(manifest, {"app": "ours"}, {})
    assert manifest["metadata"]["labels"] == {"app": "ours"}
    assert manifest["spec"]["template"]["metadata"]["labels"] == {"app": "ours"}


def test_conditions_stay_bounded_and_change_only_with_news():
    status = Status().with_condition("Backoff", 1, "r", "m")
    assert status.with_condition("Backoff", 2, "r", "m") == status
    status = status.with_condition("Dispatched", 3).with_condition("Backoff", 4)
    assert [condition.type for condition in status.conditions] == ["Dispatched", "Backoff"]
