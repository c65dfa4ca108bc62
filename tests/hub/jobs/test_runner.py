"""The first process of a job, started as its container starts it."""

import ast
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_spawner.core.jobs import runs
from gpu_spawner.hub.jobs import runner
from gpu_spawner.hub.jobs.pods import RUNNER_ARGS
from tests.support.waiting import PATIENCE, eventually

SOURCE = Path(runner.__file__).read_text()


@pytest.fixture
def start(tmp_path):
    def start(*command, run="first", **task):
        job = {"command": command, "notebook": "", "cwd": "", "env": {}, "gpus": 0} | task
        env = {
            "HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
            "GPU_JOB_ID": "7",
            "GPU_JOB_ATTEMPT": "1",
            "GPU_SPAWNER_RUNNER": SOURCE,
            "GPU_SPAWNER_JOB": json.dumps(job),
            "GPU_SPAWNER_FILES": "gpu-jobs/7",
            "GPU_SPAWNER_RUN": run,
        }
        args = [sys.executable, *RUNNER_ARGS[1:]]
        return subprocess.Popen(
            args, env=env, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    return start


def result(process):
    """Its exit status, and its last words."""
    _, printed = process.communicate(timeout=PATIENCE)
    return process.returncode, printed.strip().removeprefix(runs.LAST_WORDS)


def log(home):
    return (home / "gpu-jobs/7.log").read_text()


def test_it_can_run_on_an_old_python_with_no_package_of_ours():
    tree = ast.parse(SOURCE, feature_version=(3, 8))
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert modules <= sys.stdlib_module_names


def test_the_command_gets_the_callers_environment_and_none_of_the_runners(start, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mine").symlink_to("/usr/bin/env")
    assert result(start("mine", env={"PATH": str(tmp_path / "bin")}, cwd="~/bin")) == (0, "")
    assert f"PWD={tmp_path}/bin" in log(tmp_path)
    assert "GPU_SPAWNER" not in log(tmp_path)


def test_one_run_never_starts_twice_and_the_next_adds_to_the_log(start, tmp_path):
    assert result(start("printf", "%s-run", "one")) == (0, "")
    assert result(start("printf", "%s-run", "one")) == (127, runs.RAN_BEFORE)
    assert result(start("printf", "%s-run", "two", run="second")) == (0, "")
    assert (log(tmp_path).count("one-run"), log(tmp_path).count("two-run")) == (1, 1)


@pytest.mark.parametrize(
    ("command", "task", "code", "words"),
    [
        (["nonesuch"], {}, 127, "nonesuch cannot be run: No such file or directory."),
        (["true"], {"cwd": "/nowhere"}, 127, "There is no folder /nowhere."),
        ([], {"notebook": "/a.ipynb"}, 127, "There is no notebook /a.ipynb."),
        (["sh", "-c", "kill -SEGV $$"], {}, 139, ""),
        (["sh", "-c", "echo CUDA out of memory.; exit 1"], {}, 1, "It ran out of GPU memory."),
    ],
)
def test_a_failure_says_why(start, command, task, code, words):
    status, said = result(start(*command, **task))
    assert status == code
    assert said.startswith(words)


def test_a_home_that_cannot_be_written_is_told_of(start, tmp_path):
    (tmp_path / "gpu-jobs").touch()
    assert result(start("true"))[1].startswith("Its log cannot be written")


def test_sigterm_reaches_a_process_in_another_session_and_it_has_time_to_save(start, tmp_path):
    train = "trap 'sleep 0.3; touch saved; exit' TERM; touch ready; while :; do sleep 0.1; done"
    process = start("sh", "-c", 'setsid sh -c "$0"; true', train)
    eventually((tmp_path / "ready").exists)
    os.killpg(process.pid, signal.SIGTERM)  # as `tini -g` does
    assert result(process)[0] == 143
    assert (tmp_path / "saved").exists()
