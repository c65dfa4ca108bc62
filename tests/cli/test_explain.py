"""`explain` for a user: what they have now, and what became of their last runs."""

import pytest
from click.testing import CliRunner

from gpu_spawner.cli.explain import explain
from gpu_spawner.history import store
from tests.support.dispatcher import reaches
from tests.support.history import past_run
from tests.support.manifests import wrapper


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reserved = {"ending": "reserved", "made_way_for": "reservation", "made_way_for_name": "class"}
    array = [past_run(9 + id_, kind="job", name=f"h/job-ada-{id_}-1-0a1b2c3d") for id_ in range(9)]
    runs = [past_run(kind="notebook", name="h/jupyter-ada", **reserved), *array]
    store.open("past.sqlite", create=True).write([*runs, past_run(user="bo")])
    return "--db", "past.sqlite"


def run(kubeconfig, *args):
    return CliRunner().invoke(explain, args, env={"KUBECONFIG": str(kubeconfig)})


def test_a_user_is_explained_with_or_without_work_and_history(cluster, start_dispatcher, history):
    cluster.add_node("gpu", gpus=2)
    cluster.create(wrapper("train", gpus=2, annotations={"gpu-spawner/user": "ada"}))
    start_dispatcher()
    reaches(cluster, "train", running=1)

    both = run(cluster.kubeconfig, "ada", *history).stdout
    assert "It has had 2 GPUs since " in both
    *jobs, server = (line for line in both.splitlines() if line.startswith("- "))
    assert [line.partition(",")[0] for line in jobs] == [f"- Job {n}" for n in (8, 7, 6, 5, 4)]
    assert server.endswith('It was stopped to make way for the reservation "class".')

    alone = run(cluster.kubeconfig, "ada")
    assert (alone.exit_code, "train is running" in alone.stdout) == (0, True)
    assert "Past runs are not shown" in alone.stderr
    assert run(cluster.kubeconfig, "train").stderr == ""

    idle = run(cluster.kubeconfig, "bo", *history)
    assert (idle.exit_code, "bo has nothing in the queue now" in idle.stdout) == (0, True)
    assert "It finished." in idle.stdout
    for options in ((), history):
        mistyped = run(cluster.kubeconfig, "adda", *options)
        assert (mistyped.exit_code, 'Did you mean "ada"?' in mistyped.stderr) == (2, True)


def test_the_past_is_told_with_no_cluster(history):
    told = run("none", "ada", "--last", "1", *history)
    assert (told.exit_code, told.stdout.count("\n- ")) == (0, 2)
    assert "What they have now is not shown" in told.stderr


def test_a_history_that_was_named_must_be_there(history):
    told = run("none", "ada", "--db", "other.sqlite")
    assert (told.exit_code, "There is no history in" in told.stderr) == (1, True)
