"""Reservations from the command line and from kubectl, with a real dispatcher."""

import json
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.support.manifests import wrapper
from tests.support.reserving import reservation, run, standing
from tests.support.waiting import eventually


def test_an_admin_reserves_and_cancels(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    start_dispatcher()
    made = run(cluster, "reserve ml --team course --gpus 2 --for 2h --from", "tomorrow 14:00")
    assert "14:00 Europe/Berlin for 2 hours" in made.stdout
    eventually(
        lambda: cluster.get("Reservation", "ml").get("status", {}).get("state") == "Accepted"
    )
    assert run(cluster, "reserve ml --cancel").exit_code == 0
    assert not cluster.get("Reservation", "ml")


def test_a_slip_in_a_time_is_refused_but_what_was_accepted_stays(
    cluster, start_dispatcher, subtests
):
    def ago(**length):
        return {"from": f"{datetime.now(UTC) - timedelta(**length):%Y-%m-%d %H:%M}"}

    def edit(name, state, spec):
        cluster.patch("Reservation", name, {"spec": spec})
        generation = cluster.get("Reservation", name)["metadata"]["generation"]
        eventually(lambda: standing(cluster, name, state)["observedGeneration"] == generation)
        return standing(cluster, name, state)["message"]

    cluster.add_node("gpu", gpus=4)
    old = {"from": "2020-01-07 14:00 EST", "for": 1800, "weekly": True}
    cluster.create(reservation("old", gpus=1, **old))
    status = {"status": {"state": "Accepted", "observedGeneration": 1}}
    patch = ("patch", "reservation/old", "--subresource=status", "--type=merge")
    cluster.kubectl(*patch, "--patch", json.dumps(status))
    start_dispatcher()

    with subtests.test("an earlier release's stays in force, and can be corrected"):
        eventually(
            lambda: "needs a unit" in standing(cluster, "old", "Accepted").get("message", "")
        )
        assert "America/New_York" in edit("old", "Refused", {"for": "30m"})
        assert "14:00 America/New_York for 30 minutes" in edit(
            "old", "Accepted", {"from": "2020-01-07 14:00 America/New_York"}
        )

    with subtests.test("a wrong year is refused, by the command and by the dispatcher"):
        said = run(cluster, "reserve fan --node gpu --stop-running --from 2020-03-02")
        assert (said.exit_code, "is in the past" in said.stderr) == (1, True)
        cluster.create(reservation("ml", gpus=1, weekly=True, **ago(days=365)))
        assert (
            "Check the date and its year, or begin on"
            in standing(cluster, "ml", "Refused")["message"]
        )

    with subtests.test("a few minutes ago means now, and an edit cannot go further back"):
        edit("ml", "Accepted", ago(minutes=2) | {"weekly": False})
        assert "is in the past" in edit("ml", "Refused", ago(hours=1))

    with subtests.test("kubectl passes 1:30 on as text, and the dispatcher asks for a unit"):
        text = yaml.safe_dump(reservation("clock", gpus=1)).replace("2h", "1:30")
        cluster.kubectl("apply", "-f-", input=text)
        assert 'spec.for: "1:30" needs a unit' in standing(cluster, "clock", "Refused")["message"]


@pytest.mark.parametrize(("gpus", "warned"), [(2, False), (3, True)])
def test_one_in_a_file_is_checked_too(gpus, warned):
    objects = [nodes.manifest("gpu", gpus=2), reservation("ml", gpus=gpus), wrapper("work")]
    text = yaml.safe_dump_all(objects).replace("2200-01-07 14:00", "2200-01-07T14:00:00")
    result = CliRunner().invoke(main, ["simulate", "-f", "-"], input=text)
    assert result.exit_code == 0
    assert ("Reservation ml is refused. It asks for 3 GPUs" in result.stderr) == warned
