"""The `gpu` command where it needs no hub. tests/journeys/test_gpu_command.py has the rest."""

import os
import shlex
import subprocess
import sys

import pytest
from gpu_spawner_lab.command import JOBS_ARE_OFF, awaited, exit_status, parse
from gpu_spawner_lab.job_logs import Log

from gpu_spawner.core.messages import jobs as words
from tests.support.terminal import LAB, Terminal


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "gpu-jobs").mkdir()
    return Terminal({"HOME": str(tmp_path), "PATH": os.defpath})


def test_it_needs_only_the_standard_library():
    command = [sys.executable, "-S", "-m", "gpu_spawner_lab.command", "--help"]
    assert b"release" in subprocess.run(command, cwd=LAB, capture_output=True, check=True).stdout


def test_it_says_that_jobs_are_off_as_the_hub_does():
    assert JOBS_ARE_OFF == words.OFF


def test_ids_take_ranges():
    assert parse(["cancel", "9", "1-3,7", "2"]).ids == [1, 2, 3, 7, 9]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("wait 3-1", "names no jobs"),
        ("logs train", "names no jobs"),
        ("cancel 1-999999999", "more than 10,000"),
        ("cancel 1-9000 20001-29000", "more than 10,000"),
        ("run", "say what to run"),
        ("run --gpus 1 --", "say what to run"),
        ("run --gpus -1 true", "not a whole number"),
        ("run --gpu 1 true", "unrecognized arguments: --gpu"),
        ("run --gpu-memory 500M true", "whole number of GB"),
        ("run --time 600 true", "Write 600h, 600m or 600s"),
        ("run --option image true", "NAME=VALUE"),
        ("run a.ipynb 0.1", "takes no arguments"),
        ("run a.ipynb -- -x", "takes no arguments"),
        ("run a.ipynb -p lr", "expected 2 arguments"),
    ],
)
def test_bad_arguments_say_what_to_write(line, error, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(shlex.split(line))
    assert error in capsys.readouterr().err


@pytest.mark.parametrize(
    ("endings", "status"),
    [
        ([], 0),
        ([("succeeded", 0), ("failed", 3), ("failed", 4)], 3),
        ([("cancelled", None)], 1),
        ([("failed", 0)], 1),  # it saved a checkpoint at its time limit, and did not finish
    ],
)
def test_wait_exits_as_the_first_job_that_did_not_succeed(endings, status):
    assert exit_status({"state": state, "exit_code": code} for state, code in endings) == status


def test_a_bare_wait_covers_the_latest_job_and_what_has_failed_of_an_open_array():
    states = [
        ("failed", None),
        ("failed", 2),
        ("running", 2),
        ("succeeded", None),
        ("failed", None),
    ]
    jobs = [{"id": n, "state": state, "array": at} for n, (state, at) in enumerate(states, 1)]
    assert awaited(jobs) == [2, 3, 5]


def test_a_stray_word_before_the_command_is_not_taken_for_the_program(capsys):
    with pytest.raises(SystemExit):
        parse(shlex.split("run --after 7 9 -- python train.py"))
    assert "'9' is no program" in capsys.readouterr().err


def test_outside_a_server_it_says_where_it_works(shell):
    assert "only in a server that JupyterHub has started" in shell.run("gpu status", 1)


def test_logs_need_no_hub(shell):
    for age, name in enumerate(["7-new.log", "7-old.log", "70-b.log", "7-new.ipynb"]):
        (file := shell.home / "gpu-jobs" / name).write_text(f"{name}\n" * 100_000)
        os.utime(file, (100 - age, 100 - age))
    assert shell.run("gpu logs -n 1 7-8 70") == (
        "==> ~/gpu-jobs/7-new.log <==\n7-new.log\n\n==> ~/gpu-jobs/70-b.log <==\n70-b.log\n"
        "There is no log of job 8.\n"
    )
    assert shell.run("gpu logs | head -1") == "70-b.log\n"


def test_a_log_is_read_on_from_when_it_appears_and_again_if_it_is_emptied(tmp_path):
    log = Log(1, str(file := tmp_path / "log"), tail=5)
    assert list(log.read()) == []
    for text, news in [("a\n", "a\n"), ("a\nb", "b"), ("a\nb", ""), ("c", "c")]:
        file.write_text(text)
        assert b"".join(log.read()).decode() == news
    assert log.is_cut_short
    file.write_text("c[now] Exit code 143.\n")
    assert list(log.read())
    assert not log.is_cut_short
