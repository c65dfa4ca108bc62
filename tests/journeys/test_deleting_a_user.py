"""What is left of a user after an admin has deleted and erased them."""

from click.testing import CliRunner

from gpu_spawner.cli import main
from tests.support.dispatcher import reaches
from tests.support.history import runs_in
from tests.support.manifests import settings, wrapper
from tests.support.waiting import eventually

PROFILE = "jupyterhub-singleuser-profile-ada"


def test_their_waiting_work_ends_and_only_their_teams_totals_stay(cluster, start_either_hub):
    def recent_use():
        return (
            (cluster.get("ConfigMap", "gpu-spawner-use") or {}).get("data", {}).get("use.json", "")
        )

    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(fairShareHalfLife="1d"))
    hub = start_either_hub()
    history = hub.process.directory / "gpu-history.sqlite"
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    for user in ("ada", "bo"):
        cluster.create(wrapper(f"{user}-batch", annotations={"gpu-spawner/user": user}))
    cluster.create(wrapper("holder", priority=9))
    reaches(cluster, "holder", state="Pending")
    eventually(lambda: '"ada"' in recent_use() and cluster.get("ConfigMap", PROFILE))

    assert hub.api("DELETE", "/users/ada").ok

    reaches(cluster, "ada-batch", state="Failed", reason="user-deleted")
    reaches(cluster, "bo-batch", state="Pending")
    eventually(lambda: 'ada"' not in recent_use() and not cluster.get("ConfigMap", PROFILE))
    assert (
        '"ada"' not in cluster.get("ConfigMap", "gpu-spawner-deleted-users")["data"]["users.json"]
    )

    def theirs():
        return [run for run in runs_in(history) if run.user == "ada" and run.ending]

    before = eventually(lambda: len(theirs()) == 2 and theirs())
    assert CliRunner().invoke(main, ["erase", "ada", "--db", str(history)]).exit_code == 0
    after = [run for run in runs_in(history) if run.name == "(erased)"]
    assert [(r.user, r.team, r.started, r.ended) for r in after] == [
        ("", r.team, r.started, r.ended) for r in before
    ]

    hub.create_user("ada")
    cluster.delete("AppWrapper", "holder")
    cluster.delete("AppWrapper", "bo-batch")
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
