"""Reservations from the command line and from kubectl, with a real dispatcher."""

import json

from tests.support.dispatcher import reaches
from tests.support.manifests import quota, wrapper
from tests.support.reserving import event, reservation, run, standing
from tests.support.waiting import eventually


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


def test_explain_says_that_only_the_window_is_in_the_way(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    start_dispatcher()
    run(cluster, "reserve ml --team course --gpus 1 --for 2h --from +3h")
    cluster.create(wrapper("endless"))
    reaches(cluster, "endless", reason="waits-for-capacity")
    said = run(cluster, "explain endless").stdout
    assert "No other work's ending would help" in said
