import csv
import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main, tables
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.run_list import read_runs
from gpu_spawner.history import store
from gpu_spawner.history.database import FILE_NAME
from gpu_spawner.history.schema import Cause, Gap
from tests.compatibility.shapes import missing_keys
from tests.support.history import HOUR, MARCH, a_busy_march, past_run, revision_1

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "monthly-report.md"
MISREAD = ["=cmd|'/c calc'!A0", "+1", "-1", "@sum", "007", "1e5", "3-4", "mar-1", "TRUE", "'tis"]
PLAIN = ["ada", "Tesla-T4", "maria", "user-1", "模型", 'a,"b"\nc']

RELEASED = (
    "name,gpu_hours,runs,wait_median,wait_p95,busy_gpu_hours,measured_gpu_hours,refused,gave_up"
)
PRICES = "c.GPUSpawner.gpu_prices = {'T4': 2}\n"


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return store.open(FILE_NAME, create=True)


def usage(options, status=0):
    result = CliRunner().invoke(main, ["usage", *shlex.split(options)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_json_and_csv_have_the_same_figures(history):
    history.write([past_run(gpus=2, hours=3, wait=60), past_run(model="A100", wait=120)])

    [row] = json.loads((result := usage("-o json --price T4=0.5")).stdout)

    assert missing_keys(row, "busy_gpu_hours measured_gpu_hours refused gave_up") == set()
    expected = {"gpu_hours": 7, "runs": 2, "wait_median": 90, "wait_p95": 120, "cost": 3}
    assert row.items() >= {"name": "vision", **expected}.items()
    assert "no price: A100" in result.stderr
    [written] = as_rows(usage("-o csv --price T4=0.5"))
    assert {key: float(written[key]) for key in expected} == expected
    assert "cost" not in usage("-o json").stdout


@pytest.fixture
def department(history):
    history.write(
        [
            past_run(hours=4),
            past_run(hours=2, model="A100"),
            past_run(hours=1, user="bo", spare=True),
            past_run(hours=3, user="", team="speech"),
        ]
    )


def test_a_combination_has_a_line_for_each_with_the_period_its_cost_and_the_total(department):
    options = "--by team,user,model --since 2026-03 --until 2026-04 --price T4=0.5"
    found, written = (
        json.loads(usage(f"{options} -o json").stdout),
        as_rows(usage(f"{options} -o csv")),
    )

    keys = ("team", "user", "model", "cost", "spare_gpu_hours", "unpriced_models")
    assert [tuple(row[key] for key in keys) for row in found] == [
        ("vision", "ada", "T4", 2, 0, ""),
        ("vision", "ada", "A100", None, 0, "A100"),
        ("vision", "bo", "T4", 0.5, 1, ""),
        ("speech", "", "T4", 1.5, 0, ""),
    ]
    shared = {"since": "2026-03-01T00:00:00Z", "until": "2026-04-01T00:00:00Z", "total_cost": 4}
    shared |= {"total_gpu_hours": 10, "total_unpriced_gpu_hours": 2}
    assert all(row.items() >= shared.items() for row in found)
    assert list(written[0]) == list(found[0])
    assert [(row["user"], row["cost"], row["unpriced_gpu_hours"]) for row in written[1::2]] == [
        ("ada", "", "2.0"),
        ("erased or no user", "1.5", "0.0"),
    ]


def test_the_table_marks_what_has_no_price_in_its_line_and_in_the_total(department):
    result = usage("--by model --by USER --since 2026-03 --until 2026-03-09 --price T4=0.5")

    *lines, _, period = result.stdout.splitlines()
    cells = [re.split(r"\s\s+", line.strip()) for line in lines]
    assert [(*row[:4], *row[-2:]) for row in cells] == [
        ("MODEL", "USER", "GPU-HOURS", "SPARE", "COST", "UNPRICED HOURS"),
        ("T4", "ada", "4.00", "0.00", "2.00", "-"),
        ("T4", "(erased or no user)", "3.00", "0.00", "1.50", "-"),
        ("T4", "bo", "1.00", "1.00", "0.50", "-"),
        ("A100", "ada", "2.00", "0.00", "no price", "2.00"),
        ("(all)", "(all)", "10.00", "1.00", "4.00", "2.00"),
    ]
    assert period == "From 2026-03-01T00:00:00Z until 2026-03-09T00:00:00Z."
    assert "leave out 2.00 GPU-hours with no price: A100" in result.stderr


def test_a_script_finds_the_released_columns_in_place_and_can_sum_them(department):
    result = usage("--by user -o csv --price T4=0.5")

    assert result.stdout.startswith(f"{RELEASED},cost,")
    assert [row["name"] for row in as_rows(result)] == ["ada", "", "bo"]
    assert sum(float(row["cost"]) for row in as_rows(result)) == 4
    assert usage("--runs").stdout.startswith(
        "name,submitted,duration,gpus,user,team,models,cpu,memory,"
        "kind,model,started,ended,ending,estimated,busy_seconds,"
    )


@pytest.mark.parametrize(
    ("config", "options", "cost", "said"),
    [
        (PRICES, "", 2, ""),
        (PRICES, f"--db {FILE_NAME}", 2, ""),
        (PRICES, "--price T4=3", 3, ""),
        (PRICES, "--price L4=3", None, "no price: T4"),
        (PRICES, "--db copy.sqlite", "none", "add --hub-config"),
        (PRICES, "--db copy.sqlite --hub-config jupyterhub_config.py", 2, ""),
        ("", "--db copy.sqlite", "none", ""),
        ("import z2jh", "", "none", "This report has no costs"),
        ("import z2jh", "--price T4=3", 3, ""),
        (PRICES.replace("2", "'2'"), "", "none", 'the price of "T4" is'),
    ],
)
def test_the_hubs_prices_apply_unless_others_are_given(history, config, options, cost, said):
    for one in (history, store.open("copy.sqlite", create=True)):
        one.write([past_run()])
    Path("jupyterhub_config.py").write_text(config)

    result = usage(f"{options} -o json")

    assert json.loads(result.stdout)[0].get("cost", "none") == cost
    assert said in result.stderr if said else not result.stderr


@pytest.mark.parametrize("count", [0, 2, 5])
def test_a_list_is_whole_in_every_format_however_many_batches_it_takes(history, monkeypatch, count):
    monkeypatch.setattr(tables, "_ROWS_AT_ONCE", 2)
    names = ["模" * (index + 1) for index in range(count)]
    history.write([past_run(len(name), name=name) for name in names])

    assert [row["name"] for row in as_rows(usage("--runs"))] == names
    assert [row["name"] for row in json.loads(usage("--runs -o json").stdout)] == names
    assert [row.split()[0] for row in usage("--runs -o table").stdout.splitlines()] == [
        "NAME",
        *names,
    ]


def test_a_list_says_how_each_run_came_to_be_stopped(history):
    stop = {"ending": "reserved", "made_way_for": "reservation", "made_way_for_name": "=class"}
    history.write([past_run(warned=MARCH + HOUR, **stop)])

    [row] = json.loads(usage("--runs -o json").stdout)

    assert row.items() >= {**stop, "warned": "2026-03-01T01:00:00Z", "spare": False}.items()
    assert as_rows(usage("--runs"))[0]["made_way_for_name"] == "'=class"


def test_a_list_gives_replay_all_that_a_run_asked_for(history):
    asked = {"resource": "amd.com/gpu", "gpu_memory": 40960, "whole_cards": True, "pods": 2}
    asked |= {"priority": -5, "spare": True, "first_submitted": MARCH}
    history.write([past_run(gpus=2, asked_time_limit=600, time_limit=HOUR, **asked), past_run(2)])

    (run, plain), notes = read_runs("runs.csv", io.BytesIO(usage("--runs").stdout_bytes))

    assert {key: getattr(run, key) for key in asked} == asked
    assert (run.time_limit, plain.time_limit, plain.spare, notes) == (600, None, False, [])


def test_a_closed_pipe_ends_a_list_quietly(history):
    history.write([past_run(name="x" * 200) for _ in range(1200)])
    command = [sys.executable, "-m", "gpu_spawner.cli", "usage", "--runs"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as listing:
        assert listing.stdout.readline().startswith(b"name,")
        listing.stdout.close()
        assert listing.stderr.read() == b""


def test_every_report_reads_the_last_releases_history_as_it_is(tmp_path):
    db = f"--db {revision_1(tmp_path / 'old.sqlite')}"

    lines = as_rows(usage(f"{db} --by user,model -o csv"))

    assert ("ada", "Tesla-T4", "2.0") in [(r["user"], r["model"], r["gpu_hours"]) for r in lines]
    assert [row["spare"] for row in as_rows(usage(f"{db} --runs"))] == ["false"] * 3
    assert [row["ending"] for row in as_rows(usage(f"{db} --unmet"))] == ["refused"]


def test_a_name_stays_text_in_a_spreadsheet_and_reaches_replay_whole(history):
    names = [*MISREAD, *PLAIN]
    history.write([past_run(name=one, user=one, team=one, model=one, cpu=500) for one in names])

    cells = {row["name"] for row in as_rows(usage("--by user -o csv"))}
    runs, passed_over = read_runs("runs.csv", io.BytesIO(usage("--runs").stdout_bytes))

    assert cells == {*(f"'{name}" for name in MISREAD), *PLAIN}
    combined = as_rows(usage("--by team,user,model -o csv --price L4=1"))
    for column in ("team", "user", "model", "unpriced_models"):
        assert {row[column] for row in combined} == cells
    assert {(run.name, run.user, run.team, run.cpu) for run in runs} == {
        (name, name, name, 500) for name in names
    }
    assert not passed_over


def test_unmet_requests_have_a_list_of_their_own(history):
    history.write([past_run(started=None, hours=0, wait=90, ending="gave-up")])

    assert as_rows(usage("--runs")) == []
    assert [(row["wait"], row["ending"]) for row in as_rows(usage("--unmet"))] == [
        ("90", "gave-up")
    ]


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ("", 0, "No GPU was used"),
        ("-o json", 0, "[]"),
        ("--since march", 2, 'since: "march" is not a time'),
        ("--price T4", 2, "Tesla-T4=0.35"),
        ("--price T4=nan", 2, "0 or more"),
        ("--db missing.sqlite", 1, "There is no history in"),
        ("--by team,users", 2, 'Did you mean "user"?'),
    ],
)
def test_it_says_why_there_is_no_report(history, options, status, said):
    assert said in usage(options, status).output


@pytest.mark.parametrize(
    ("config", "status", "said"),
    [
        ("c.GPUSpawner.history_db_url = 'other.sqlite'", 0, "vision"),
        ("c.JupyterHub.db_url = 'data/hub.sqlite'", 1, "data/gpu-history.sqlite"),
        ("c.GPUSpawner.history_db_url = 'off'", 1, "keeps no history"),
        ("import z2jh", 1, "cannot be run here (ModuleNotFoundError"),
    ],
)
def test_the_hubs_config_says_where_the_history_is(history, config, status, said):
    store.open("other.sqlite", create=True).write([past_run()])
    Path("hub.py").write_text(config)
    assert said in usage("--hub-config hub.py", status).output


def test_every_form_of_a_report_that_lacks_runs_says_so(history):
    history.write([past_run()])
    with history.writing() as connection:
        store.note_gap(connection, Gap(Cause.LOST, MARCH + 24 * HOUR, MARCH + 30 * HOUR))

    for options in ("", "-o json", "-o csv", "--runs", "--unmet", "--since 2026-03-02"):
        assert "incomplete. Runs from 2026-03-02T00:00:00Z to" in usage(options).stderr
    assert "No GPU was used" not in usage("--since 2026-03-02").output
    assert [row["incomplete"] for row in as_rows(usage("-o csv"))] == ["true"]
    whole = usage("-o csv --until 2026-03-02")
    assert (whole.stderr, as_rows(whole)[0]["incomplete"]) == ("", "false")


def test_the_guides_worked_example_prints_what_the_guide_shows(history):
    history.write(a_busy_march())
    guide = GUIDE.read_text()
    Path("cluster.yaml").write_text(yaml.safe_dump(nodes.manifest("first", gpus=8)))
    Path("more.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    Path("jupyterhub_config.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    steps = re.findall(r"^\$ gpu-spawner (.*?)(?: > (.*))?\n([^$`]*)", guide, re.MULTILINE)

    assert len(steps) == 5
    for command, file, shown in steps:
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        if file:
            Path(file).write_bytes(result.stdout_bytes)
        else:
            assert result.output.split() == shown.split(), result.output
