import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Item
from gpu_spawner.core.scheduling.endings import Cause, Ending, ItemState, item_state, next_ending
from tests.support.records import amounts, pod, workload

SETTINGS = Settings(unschedulable_timeout=10, machine_timeout=50)
JOB, OTHER_JOB = Item("batch/v1", "Job", "a"), Item("batch/v1", "Job", "b")
SERVICE, DEPLOYMENT = Item("v1", "Service", "s"), Item("apps/v1", "Deployment", "d")
CUSTOM = Item("example.com/v1", "Training", "t", done_when=("done",))
ACTIVE, SUCCEEDED, FAILED, GONE = ItemState
RUNNING = pod("n")
STUCK = pod(phase="Pending", unschedulable="no room", unschedulable_since=105)


@pytest.mark.parametrize(
    ("item", "conditions", "state"),
    [
        (JOB, frozenset(), ACTIVE),
        (JOB, frozenset({"complete"}), SUCCEEDED),
        (JOB, frozenset({"failed"}), FAILED),
        (JOB, None, GONE),
        (Item("batch/v1", "Job", "a", cleans_up=True), None, SUCCEEDED),
        (CUSTOM, frozenset({"alldone"}), SUCCEEDED),
        (CUSTOM, frozenset({"done", "failed"}), FAILED),
    ],
)
def test_an_items_state_follows_its_conditions(item, conditions, state):
    assert item_state(item, conditions) is state


@pytest.mark.parametrize(
    ("states", "cause"),
    [
        ({JOB: SUCCEEDED, SERVICE: ACTIVE}, Cause.COMPLETED),
        ({CUSTOM: SUCCEEDED}, Cause.COMPLETED),
        ({JOB: SUCCEEDED, OTHER_JOB: ACTIVE}, None),
        ({DEPLOYMENT: ACTIVE}, None),
        ({JOB: ACTIVE, OTHER_JOB: FAILED}, Cause.ITEM_FAILED),
        ({DEPLOYMENT: GONE}, Cause.ITEM_DELETED),
    ],
)
def test_work_ends_when_all_that_can_finish_has_succeeded_or_anything_is_lost(states, cause):
    by_key = {item.key: state for item, state in states.items()}
    ending = next_ending(workload(items=tuple(states)), [RUNNING], by_key, SETTINGS)
    assert (ending and ending.cause) is cause


@pytest.mark.parametrize(
    ("fields", "pods", "ending"),
    [
        ({}, [RUNNING], None),
        ({"time_limit": 60}, [RUNNING], Ending(Cause.TIME_LIMIT, 160)),
        ({"time_limit": 60}, [STUCK], Ending(Cause.UNSCHEDULABLE, 115, "no room")),
        ({"without_room": True}, [STUCK], Ending(Cause.UNSCHEDULABLE, 155, "no room")),
        ({"min_available": 2}, [RUNNING], Ending(Cause.TOO_FEW_PODS, 400, "1")),
        ({"min_available": 2}, [RUNNING, pod("n", phase="Succeeded")], None),
        ({}, [], Ending(Cause.TOO_FEW_PODS, 110, "0")),
        ({"items": (CUSTOM,)}, [], None),
    ],
)
def test_the_earliest_deadline_ends_a_run(fields, pods, ending):
    work = workload(admitted_at=100, **{"items": (JOB,)} | fields)
    assert next_ending(work, pods, {}, SETTINGS) == ending


def test_a_contested_pod_keeps_its_place_with_the_scheduler():
    assert next_ending(workload(items=(JOB,)), [STUCK], {}, SETTINGS, contested=True) is None


@pytest.mark.parametrize(
    ("admitted", "third", "cause"),
    [
        (2, {}, Cause.OUTGROWN),
        (3, {}, None),
        (None, {}, None),
        (2, {"terminating": True}, None),
        (2, {"phase": "Pending"}, None),
        (2, {"member": Membership("w", item="DaskWorkerGroup/more")}, None),
    ],
)
def test_a_dask_cluster_may_run_no_more_gpu_workers_than_were_admitted(admitted, third, cause):
    largest = admitted and amounts(gpus=admitted)
    cluster = Item("kubernetes.dask.org/v1", "DaskCluster", "d", largest=largest)
    worker = {"gpus": 1, "phase": "Running", "member": Membership("w", item=cluster.key)}
    pods = [pod("n", **worker), pod("n", **worker), pod("n", **worker | third)]
    ending = next_ending(workload(items=(cluster,)), pods, {}, SETTINGS)
    assert (ending and ending.cause) is cause
