"""A budget is charged what a real hub's history reports, even with no dispatcher to see an end."""

import time

import pytest

from tests.support.budgets import budget, stored
from tests.support.dispatcher import finish, reaches
from tests.support.history import runs_in
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

# The history and the meter each see an end a moment after it, so a run must be long beside that.
RUNS_FOR = 60


def test_a_budget_agrees_with_the_history(cluster, start_hub, start_dispatcher, tmp_path):
    def unsettled():
        return {user for user, one in stored(cluster).items() if one.get("running")}

    history = tmp_path / "history.sqlite"
    cluster.add_node("gpu", gpus=4)
    cluster.create(budget(hours=100, eachUser=True))
    dispatcher = start_dispatcher().says("Dispatching")
    hub = start_hub(
        f"c.GPUSpawner.history_db_url = {str(history)!r}\n"
        "gpu_spawner.hub.configure(c, dispatcher=False)"
    )
    for user, gpus in (("ada", 2), ("bo", 1)):
        hub.start(user, {"gpu": gpus})
        hub.wait_until_ready(user)
    cluster.create(wrapper("batch"))
    reaches(cluster, "batch", running=1)
    time.sleep(RUNS_FOR)
    hub.stop("ada")
    finish(cluster, "batch")
    eventually(lambda: unsettled() == {"bo"})

    dispatcher.kill()
    hub.stop("bo")
    eventually(lambda: not unsettled())
    start_dispatcher().says("Dispatching")
    cluster.create(wrapper("cpu", gpus=0))
    reaches(cluster, "cpu", running=1)

    eventually(lambda: all(run.ended for run in runs_in(history)))
    reported = {run.user: run.gpus * (run.ended - run.started) for run in runs_in(history)}
    charged = {user: one["gpuSeconds"] for user, one in stored(cluster).items()}
    assert charged == pytest.approx(reported, rel=0.01)
