"""The recorder on a real cluster, with our dispatcher and no hub."""

from gpu_spawner.history import schema, store
from tests.support.dispatcher import finish, reaches
from tests.support.history import recording, runs_in, states_in
from tests.support.manifests import model, pod, quota, settings, wrapper
from tests.support.waiting import soon


def labelled(name, labels, **annotations):
    found = pod(name, gpus=1)
    found["metadata"] |= {"labels": labels, "annotations": annotations}
    return found


async def test_every_kind_of_run_is_recorded_once_across_a_restart(
    cluster, start_dispatcher, tmp_path
):
    url, user = tmp_path / "history.sqlite", "hub.jupyter.org/username"
    cluster.add_node("gpu", gpus=8, labels=model("T4"))
    cluster.create_all(*quota(8, {"vision": 3, "default": 5}, hard=["vision"]))
    start_dispatcher()
    gated = labelled("gated", {"gpu-spawner/gated": "true"})
    gated["spec"]["schedulingGates"] = [{"name": "gpu-spawner/quota"}]
    running = dict.fromkeys(("job", "lost", "gated", "model", "notebook"), "running")

    async with recording(cluster, url):
        cluster.create_all(
            wrapper("job", gpus=2, team="vision", annotations={"gpu-spawner/user": "ada"}),
            wrapper("lost", team="vision"),
            wrapper("next", gpus=3, team="vision"),
            wrapper("huge", gpus=9),
            wrapper("no-gpus", gpus=0),
            gated,
            labelled("model", {"serving.kserve.io/inferenceservice": "chat"}),
            labelled("notebook", {user: "bo"}, **{user: "bo"}),
        )
        before = running | {"next": "waiting", "huge": "waiting"}
        await soon(lambda: states_in(url) == sorted(before.items()))
        for name in ("next", "huge"):
            cluster.delete("AppWrapper", name)
        finish(cluster, "job")
        after = running | {"job": "finished", "next": "gave-up", "huge": "refused"}
        await soon(lambda: states_in(url) == sorted(after.items()))

    cluster.delete("AppWrapper", "lost")
    cluster.create(wrapper("unseen"))
    finish(cluster, "unseen")
    reaches(cluster, "unseen", state="Completed")

    async with recording(cluster, url):
        cluster.delete("Pod", "gated")
        after |= {"lost": "unknown", "unseen": "finished"}
        await soon(lambda: dict(states_in(url)).get("unseen"))
        await soon(lambda: dict(states_in(url))["gated"] != "running")

    del after["gated"]
    runs = {run.name.partition("/")[2]: run for run in runs_in(url)}
    assert [pair for pair in states_in(url) if pair[0] != "gated"] == sorted(after.items())
    job = runs["job"]
    assert (job.kind, job.user, job.team, job.gpus) == ("wrapper", "ada", "vision", 2)
    assert job.submitted <= job.started < job.ended
    assert (job.estimated, runs["lost"].estimated) == (False, True)
    assert runs["unseen"].started < runs["unseen"].ended
    assert (runs["notebook"].kind, runs["notebook"].user) == ("notebook", "bo")
    assert runs["model"].kind == runs["gated"].kind == "model"
    assert {run.model for run in runs.values() if run.started} == {"T4"}
    with store.open(str(url)).reading() as connection:
        assert [row[1:] for row in connection.execute(schema.capacity.select())] == [("T4", 8)]


async def test_work_whose_pods_went_while_the_dispatcher_was_down_too(
    cluster, start_dispatcher, tmp_path
):
    url = tmp_path / "history.sqlite"
    cluster.add_node("gpu", gpus=1)
    dispatcher = start_dispatcher()
    async with recording(cluster, url):
        cluster.create(wrapper("job"))
        await soon(lambda: states_in(url) == [("job", "running")])
    dispatcher.kill()
    finish(cluster, "job")
    [before] = runs_in(url)

    async with recording(cluster, url):
        cluster.create(wrapper("later"))
        await soon(lambda: ("later", "waiting") in states_in(url))
        cluster.delete("AppWrapper", "job")
        [after] = await soon(lambda: [run for run in runs_in(url) if run.ended])

    assert (after.id, after.ended, after.estimated) == (before.id, before.last_seen, True)


async def test_a_name_that_nothing_vouches_for_is_not_a_hub_users(cluster, tmp_path):
    url, as_ada = tmp_path / "history.sqlite", {"hub.jupyter.org/username": "ada"}
    async with recording(cluster, url, notebooks_in="elsewhere"):
        cluster.create(wrapper("job", annotations=as_ada))
        [run] = await soon(lambda: runs_in(url))
        assert run.user == f"{cluster.namespace}/ada"

        cluster.create(settings(trustedUserNamespaces=cluster.namespace))
        cluster.create(wrapper("checked", annotations=as_ada))
        await soon(lambda: "ada" in {run.user for run in runs_in(url)})


async def test_a_reclaim_is_recorded_whether_or_not_the_hub_saw_it(
    cluster, start_dispatcher, tmp_path
):
    url = tmp_path / "history.sqlite"
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*quota(2, {"a": 0, "b": 2}))
    start_dispatcher("--reclaim", "--reclaim-notice=1")
    async with recording(cluster, url):
        cluster.create_all(wrapper("one", team="a"), wrapper("two", team="a"))
        await soon(lambda: states_in(url) == [("one", "running"), ("two", "running")])
        cluster.create(wrapper("seen", team="b"))
        await soon(lambda: ("seen", "running") in states_in(url))
    cluster.create(wrapper("unseen", team="b"))
    reaches(cluster, "unseen", running=1)
    async with recording(cluster, url):
        await soon(lambda: [state for _, state in states_in(url)].count("reclaimed") == 2)

    for run in (run for run in runs_in(url) if run.ended):
        assert (run.made_way_for, run.made_way_for_name, run.estimated) == ("wrapper", "b", False)
        assert run.started <= run.warned < run.ended
