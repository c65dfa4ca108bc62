import csv
import io
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.run_list import read_runs
from gpu_spawner.history import store
from gpu_spawner.history.database import FILE_NAME
from gpu_spawner.history.schema import Cause, Gap
from tests.compatibility.shapes import missing_keys
from tests.support.history import HOUR, MARCH, a_busy_march, past_run

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "monthly-report.md"
MISREAD = ["=cmd|'/c calc'!A0", "+1", "-1", "@sum", "007", "1e5", "3-4", "mar-1", "TRUE", "'tis"]
PLAIN = ["ada", "Tesla-T4", "maria", "user-1", "模型", 'a,"b"\nc']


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


def test_a_name_stays_text_in_a_spreadsheet_and_reaches_replay_whole(history):
    names = [*MISREAD, *PLAIN]
    history.write([past_run(name=name, user=name, team=name, cpu=500) for name in names])

    cells = {row["name"] for row in as_rows(usage("--by user -o csv"))}
    runs, passed_over = read_runs("runs.csv", io.BytesIO(usage("--runs").stdout_bytes))

    assert cells == {*(f"'{name}" for name in MISREAD), *PLAIN}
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
        ("--db x --hub-config gpu-history.sqlite", 2, "not both"),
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
    steps = re.findall(r"^\$ gpu-spawner (.*?)(?: > (.*))?\n([^$`]*)", guide, re.MULTILINE)

    assert len(steps) == 4
    for command, file, shown in steps:
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        if file:
            Path(file).write_bytes(result.stdout_bytes)
        else:
            assert result.output.split() == shown.split(), result.output
