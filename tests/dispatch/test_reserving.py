"""Reservations from the command line and from kubectl, with a real dispatcher."""

import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo import nodes
from tests.support.dispatcher import reaches
from tests.support.manifests import quota, wrapper
from tests.support.reserving import event, run
from tests.support.waiting import eventually


def reservation(name, **spec):
    return {
        "apiVersion": "gpu-spawner.internal/v1",
        "kind": "Reservation",
        "metadata": {"name": name},
        "spec": {"team": "course", "from": "2200-01-07 14:00", "for": "2h"} | spec,
    }


def standing(cluster, name, state):
    def found():
        return cluster.get("Reservation", name).get("status", {})

    eventually(lambda: found().get("state") == state)
    return found()


def test_an_admin_reserves(cluster, start_dispatcher, subtests):
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(
        *quota(4, {"course": 2, "default": 2}),
        wrapper("endless", gpus=2, annotations={"gpu-spawner/user": "ada"}),
    )
    start_dispatcher()
    reaches(cluster, "endless", running=1)
    weekly = "reserve ml --team course --gpus 2 --for 2h --weekly --from"

    with subtests.test("work in the way is named, and left running"):
        made = run(cluster, weekly, "tomorrow 14:00")
        assert "14:00 Europe/Berlin for 2 hours, every week" in made.stdout
        assert "endless (user ada, 2 GPUs, no time limit)" in made.stdout
        eventually(lambda: "endless" in str(standing(cluster, "ml", "Accepted").get("inTheWay")))
        assert run(cluster, weekly, "tomorrow 14:00").exit_code == 0
        assert "already" in run(cluster, weekly, "tomorrow 18:00").stderr
        [listed] = json.loads(run(cluster, "status -o json").stdout)["reservations"]
        assert (listed["state"], listed["ends_at"] - listed["starts_at"]) == ("Accepted", 7200)
        assert "2 GPUs for team course" in run(cluster, "status").stdout

    with subtests.test("a refusal has the numbers, and makes nothing"):
        clash = run(cluster, "reserve x --team default --gpus 1 --for 8d --from now")
        assert (clash.exit_code, "3 would be reserved" in clash.stderr) == (1, True)
        typo = run(cluster, "reserve x --team default --gpus 1 --for 1h --from soon")
        assert (typo.exit_code, "--from" in typo.stderr) == (2, True)
        assert not cluster.get("Reservation", "x")

    with subtests.test("one from kubectl is refused in its status, until it fits"):
        cluster.kubectl("apply", "-f-", input=json.dumps(reservation("y", gpus=1, **{"for": "8d"})))
        assert '"ml"' in standing(cluster, "y", "Refused")["message"]
        assert event(cluster, "Refused")["involvedObject"]["name"] == "y"
        assert "Reservation y is refused" in run(cluster, "doctor").stdout
        assert run(cluster, "reserve ml --cancel").exit_code == 0
        standing(cluster, "y", "Accepted")
        cluster.patch("Reservation", "y", {"spec": {"timeZone": "Mars"}})
        assert "spec.timeZone" in standing(cluster, "y", "Refused")["message"]
        assert run(cluster, "reserve ml --cancel").exit_code == 1


@pytest.mark.parametrize(("gpus", "warned"), [(2, False), (3, True)])
def test_one_in_a_file_is_checked_too(gpus, warned):
    objects = [nodes.manifest("gpu", gpus=2), reservation("ml", gpus=gpus), wrapper("work")]
    text = yaml.safe_dump_all(objects).replace("2200-01-07 14:00", "2200-01-07T14:00:00")
    result = CliRunner().invoke(main, ["simulate", "-f", "-"], input=text)
    assert result.exit_code == 0
    assert ("Reservation ml is refused. It asks for 3 GPUs" in result.stderr) == warned
