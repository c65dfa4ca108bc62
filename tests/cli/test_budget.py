"""`gpu-spawner budget`, and what the other commands and the dispatcher tell an admin of budgets."""

import json
import shlex
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.compatibility.commands import on_files
from tests.support.budgets import budget
from tests.support.controls import timed
from tests.support.dispatcher import reaches
from tests.support.manifests import model, quota
from tests.support.reserving import event, run


def has_used(cluster, name, **hours):
    """Record these hours for each user. Those of `team` are the shared account's."""
    spec, now = cluster.get("Budget", name)["spec"], time.time()
    accounts = [
        {"user": "" if user == "team" else user, "gpuSeconds": 3600 * used, "at": now}
        for user, used in hours.items()
    ]
    scope = {key: spec[key] for key in ("team", "model", "eachUser", "every") if key in spec}
    status = {"status": scope | {"at": now, "accounts": accounts}}
    cluster.patch("Budget", name, status, subresource="status")


@pytest.fixture
def says(cluster):
    cluster.add_node("gpu", gpus=2, labels=model("Tesla-T4"))
    cluster.create_all(*quota(2, {"default": 1, "vision": 1}))

    def says(command, exits=0):
        result = run(cluster, *shlex.split(command))
        assert result.exit_code == exits, result.output
        return " ".join(result.output.split())

    return says


def test_a_change_keeps_the_other_fields_and_what_was_used(cluster, says):
    says("budget grant --team vision --hours 500 --model Tesla-T4 --until 2200-06-30")
    cluster.patch("Budget", "grant", {"metadata": {"labels": {"funder": "dfg"}}})
    has_used(cluster, "grant", team=100)

    assert "Used: 100 of 450. Left: 350." in says("budget grant --hours 450")
    assert "has 500 in all" in says("budget grant --top-up 50")
    says("budget grant --hours 1 --dry-run")

    stored = cluster.get("Budget", "grant")
    assert stored["metadata"]["labels"] == {"funder": "dfg"}
    assert stored["spec"] == {
        "team": "vision",
        "hours": 500,
        "model": "Tesla-T4",
        "until": "2200-06-30",
        "timeZone": "Europe/Berlin",
    }
    [listed] = json.loads(says("budget -o json"))
    assert [listed[key] for key in ("name", "hours", "used", "renews")] == ["grant", 500, 100, None]
    assert "starts again from 0" in says("budget grant --model '' --until ''")
    says("budget grant --cancel")
    assert says("budget -o json") == "[]"


def test_a_top_up_lasts_for_its_period_and_can_be_for_one_user(cluster, says):
    old = {"hours": 100, "at": "2020-01-01T00:00:00Z"}
    each = {"every": "week", "eachUser": True, "timeZone": "Asia/Tokyo", "topUps": [old]}
    cluster.create(budget("homework", hours=20, **each))
    has_used(cluster, "homework", adam=19, bo=18)

    assert "adam has 25 in all until it renews" in says("budget homework --top-up 5 --user adam")
    assert 'Did you mean "adam"?' in says("budget homework --top-up 5 --user adan --dry-run")
    says("budget homework --top-up 1")

    shown = json.loads(says("budget homework -o json"))
    assert (shown["hours"], shown["used"]) == (21, 37)
    assert [(one["user"], one["left"], one["nearly_spent"]) for one in shown["users"]] == [
        ("adam", 7, False),
        ("bo", 3, True),
    ]
    renews = datetime.fromtimestamp(shown["renews"], ZoneInfo("Asia/Tokyo"))
    assert f"{renews:%a %H:%M}" == "Mon 00:00"
    assert "bo 21 18 0 3 past 80%" in says("budget homework")
    spec = cluster.get("Budget", "homework")["spec"]
    assert (spec["hours"], [one["hours"] for one in spec["topUps"]]) == (20, [5, 1])


@pytest.mark.soak
def test_a_slip_is_named_with_its_fix(cluster, says, subtests):
    cluster.create(budget("grant", hours=5))
    for command, exits, words in (
        ("new --team visoin --hours 5", 2, '--team: There is no team "visoin". Did you mean'),
        ("new --team vision", 2, "--hours: it is missing"),
        ("New --team vision --hours 5", 2, "cannot name a budget"),
        ("grant --model Tesla-T5", 2, 'Did you mean "Tesla-T4"?'),
        ("grant --time-zone Europe/Berln", 2, 'Did you mean "Europe/Berlin"?'),
        ("grant --until 2020-01-01", 2, '--until: "2020-01-01" is in the past'),
        ("grant --top-up nan", 2, "--top-up: say how many"),
        ("grant --top-up 1 --user ada", 2, "--user: all of team default shares"),
        ("grant --hours 1 --cancel", 2, "one at a time"),
        ("grnat --hours 9", 1, 'Did you mean "grant"?'),
    ):
        with subtests.test(command):
            assert words in says(f"budget {command}", exits)
    assert [one["spec"]["hours"] for one in cluster.list("Budget")] == [5]


@pytest.mark.soak
def test_doctor_names_each_budget_that_needs_attention(cluster, says):
    cluster.create_all(
        budget("faulty", hours=5, timeZone="Mars"),
        budget("fine", hours=5),
        budget("low", hours=5),
        budget("stray", hours=5, team="visoin"),
    )
    has_used(cluster, "low", team=4)

    rows = [row for row in json.loads(says("doctor -o json", 1)) if row["check"] == "budgets"]

    assert [row["result"] for row in rows] == ["failed", "warning", "warning"]
    for row, words in zip(rows, ("spec.timeZone", "used 80%", 'mean "vision"?'), strict=True):
        assert words in row["message"]


def test_an_admin_hears_what_a_budget_stops_and_holds_back(cluster, says, start_dispatcher):
    dispatcher = start_dispatcher()
    cluster.create(timed("running", "ada"))
    reaches(cluster, "running", running=1)
    assert "stopped" not in says("budget tiny --team default --hours 2 --dry-run")

    # Nothing changes in the cluster as the mark is reached.
    assert "running (user ada) will be stopped" in says("budget tiny --team default --hours 0.0006")
    told = event(cluster, "NearlySpent")
    assert (told["involvedObject"]["name"], told["type"]) == ("tiny", "Warning")

    cluster.create(timed("next"))
    reaches(cluster, "next", reason="over-budget")
    assert "--top-up" in says("explain next")
    assert all(words in says("status") for words in ("over-budget", "past 80%"))
    assert dispatcher.log().count("has used 80%") == 1

    says("budget tiny --top-up 10")
    reaches(cluster, "next", running=1)


def test_simulate_reads_budgets_from_files():
    objects = nodes.manifest("gpu", gpus=2), timed("first"), timed("second")
    first, second = on_files("simulate", budget("grant", hours=1.5), *objects)
    assert "Budget" not in first["message"]
    assert "Budget grant has too little left" in second["message"]

    text = yaml.safe_dump_all([budget("grant", hours="many"), *objects])
    result = CliRunner().invoke(main, ["simulate", "-f", "-"], input=text)
    assert (result.exit_code, "(Budget grant): spec.hours" in result.stderr) == (2, True)
