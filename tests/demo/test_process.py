import subprocess
import sys

import pytest

from gpu_spawner.demo.errors import DemoError
from gpu_spawner.demo.process import Process
from tests.support.processes import working_in
from tests.support.waiting import eventually

# Ignores SIGTERM, and leaves its session as a Jupyter kernel does.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    open("ready", "w").close()
time.sleep(600)
"""

PARENT = """
import pathlib, sys
from gpu_spawner.demo.process import Process
Process("child", [sys.executable, "-c", sys.argv[1]], log=pathlib.Path(sys.argv[2])).wait()
"""


def test_stopping_ends_a_process_that_ignores_sigterm_and_all_it_started(tmp_path):
    with Process("child", [sys.executable, "-c", STUBBORN], log=tmp_path / "log") as process:
        process.wait_until((tmp_path / "ready").exists)

        process.stop(grace=0.1)

        assert working_in(tmp_path) == []


def test_nothing_outlives_a_parent_that_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", PARENT, STUBBORN, tmp_path / "log"]) as parent:
        try:
            eventually((tmp_path / "ready").exists)
            assert working_in(tmp_path)
        finally:
            parent.kill()

    eventually(lambda: not working_in(tmp_path))


def test_a_process_that_ends_before_it_is_ready_is_reported_with_its_log(tmp_path):
    command = [sys.executable, "-c", "raise SystemExit(3)"]
    with (
        Process("etcd", command, log=tmp_path / "etcd.log") as process,
        pytest.raises(DemoError, match=r"etcd exited with status 3\. See .*etcd\.log"),
    ):
        process.wait_until(lambda: False)
