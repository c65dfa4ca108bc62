import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.support import claims
from tests.support.manifests import model, quota, settings, subtree, wrapper

HOUR = 3600
HEADER = "name,submitted,duration,gpus,team\n"
MONDAY = f"""{HEADER}\
train,2026-03-02 09:00,10h,8,vision
tune,2026-03-02 10:00,2h,4,speech
probe,2026-03-02 11:00,1h,4,speech
"""


def machine(name="first", gpus=8):
    return nodes.gpu_manifest(
        name, cpu="64", memory="512Gi", gpus=gpus, product="A100", gpu_memory_mib=40960
    )


@pytest.fixture
def replay(tmp_path):
    def replay(runs, *objects, options="-o json", status=0):
        (path := tmp_path / "runs.csv").write_text(runs)
        command = ["replay", "--runs", str(path), "-f", "-", *options.split()]
        result = CliRunner().invoke(main, command, input=yaml.safe_dump_all(objects))
        assert result.exit_code == status, result.output
        return result

    return replay


def figures(result, *keys):
    found = json.loads(result.stdout)
    return [found[key] for key in keys]


def test_the_table_gives_each_team_and_the_whole(replay):
    result = replay(MONDAY, machine(), options="")

    assert [line.split() for line in result.stdout.splitlines()[1:4]] == [
        ["speech", "2", "0", "8h30m", "9h00m", "12.5%"],
        ["vision", "1", "0", "0s", "0s", "83.3%"],
        ["(all)", "3", "0", "5h40m", "9h00m", "95.8%"],
    ]
    assert result.stderr == ""


def test_what_eight_more_cards_would_have_done(replay):
    result = replay(MONDAY, machine(), machine("second"))

    assert figures(result, "wait_mean", "wait_p95", "utilisation") == [0, 0, 92 / 160]


def test_more_cards_do_nothing_until_the_quota_grows_too(replay):
    tree = quota(8, {"vision": 4, "speech": 4})
    result = replay(MONDAY, machine(), machine("second"), *tree)

    assert figures(result, "wait_p95") == [9 * HOUR]
    assert "quota allows 8 of the 16 GPUs" in result.stderr


def test_what_a_four_hour_limit_would_have_done(replay):
    result = replay(MONDAY, machine(), settings(timeLimit="4h"))

    assert figures(result, "wait_mean", "wait_p95", "cut_short") == [5 * HOUR / 3, 3 * HOUR, 1]


def test_what_reclaim_would_have_done(replay):
    tree = quota(8, {"vision": 4, "speech": 4})
    result = replay(MONDAY, machine(), *tree, options="-o json --reclaim")
    (teams,) = figures(result, "teams")

    assert teams["vision"]["evicted"] == 1
    assert teams["speech"]["wait_mean"] < HOUR


def test_a_quota_by_model_is_read_from_the_files(replay):
    root = subtree("root", {"root": 9})
    teams = subtree("teams", {"a": {"nvidia.com/gpu": 9, "gpu-model/A100": 1}}, "root", ["a"])
    small = nodes.manifest("small", gpus=1, labels=model("T4"))
    result = replay(HEADER + "run,0,60,1,a\n" * 3, machine(), small, root, teams)

    assert figures(result, "wait_mean", "never_started") == [20, 0]


def test_runs_that_never_start_are_counted_and_explained(replay):
    result = replay(f"{MONDAY}huge,2026-03-02 12:00,1h,16,vision\n", machine())
    runs, never, wait, (reason,) = figures(result, "runs", "never_started", "wait_p95", "reasons")

    assert (runs, never, wait) == (4, 1, 9 * HOUR)
    assert (reason["runs"], reason["first"], reason["outcome"]) == (1, "huge", "never-fits")


def test_a_long_list_shows_progress_on_standard_error(replay):
    rows = "".join(f"run,{second},1,1\n" for second in range(1000))
    result = replay(HEADER + rows, machine())

    assert figures(result, "runs") == [1000]
    assert "Runs started: 400 of 1000" in result.stderr.splitlines()


def test_what_does_not_count_is_said(replay):
    result = replay("name,submitted,duration,gpus,cost\n", machine(), wrapper("old"))

    assert figures(result, "runs", "utilisation", "teams") == [0, 0, {}]
    for said in ("passed over: cost", "queued work in these files was left out", "holds no run"):
        assert said in result.stderr


def test_a_bad_row_is_one_line_and_no_figures(replay):
    result = replay(MONDAY.replace("2h", "soon"), machine(), status=2)

    (line,) = result.stderr.splitlines()
    assert 'runs.csv: row 3, column duration: "soon"' in line
    assert result.stdout == ""


def test_a_run_gets_its_model_on_a_node_that_has_two(replay):
    cards = claims.card("l4", "NVIDIA L4", "23034Mi"), claims.card("t4", "Tesla T4", "15Gi")
    cluster = nodes.manifest("a", cpu="8", memory="8Gi"), claims.listing("a", *cards)
    runs = "name,submitted,duration,gpus,models\na,0,100,1,NVIDIA-L4\nb,10,5,1,NVIDIA-L4\n"
    result = replay(runs, *cluster, nodes.DEVICE_CLASS)
    assert figures(result, "never_started", "wait_p95") == [0, 90]


def budget(**spec):
    spec = {"team": "speech", "hours": 8, "every": "week"} | spec
    meta = {"name": "weekly"}
    return {
        "apiVersion": "gpu-spawner.internal/v1",
        "kind": "Budget",
        "metadata": meta,
        "spec": spec,
    }


def test_a_budget_in_the_files_holds_a_team_back_until_monday(replay):
    result = replay(MONDAY, machine(), budget(timeZone="Europe/Berlin"))
    assert (figures(result, "wait_p95"), result.stderr) == ([(7 * 24 - 12) * HOUR], "")


@pytest.mark.parametrize("spec", [{"team": "speach"}, {"until": "2026-01-31"}])
def test_a_budget_that_binds_no_run_gets_a_warning(replay, spec):
    assert "Budget weekly has no effect" in replay(MONDAY, machine(), budget(**spec)).stderr
