"""The guide "Train overnight", followed in a server's terminal."""

import os
import re
import signal
import subprocess

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from tests.docs.examples import examples
from tests.support.jobs import JOBS_ON
from tests.support.terminal import Terminal

GUIDE = [one for one in examples() if one.page == "docs/guides/train-overnight.md"]


def follow(shell, example):
    if example.file_name:
        (shell.home / example.file_name).write_text(example.text)
    else:
        printed = " ".join(shell.run(f"({example.text}) 2>/dev/null").split())
        assert re.fullmatch(example.pattern, printed)


def test_the_guide_can_be_followed(cluster, start_hub):
    cluster.add_node("gpu", gpus=5)
    hub = start_hub(JOBS_ON)
    hub.start("ada", {"gpu": 1, "duration": "1h"})
    shell = Terminal.of(hub, "ada")
    cells = [new_code_cell("lr = 0.1", metadata={"tags": ["parameters"]}), new_code_cell("lr, run")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python", "language": "python"}}
    nbformat.write(new_notebook(cells=cells, metadata=kernel), shell.home / "train.ipynb")

    for example in GUIDE:
        if "--requeue" in example.text:
            assert "(0.01, '007')" in shell.run("gpu logs -f 23")
            assert "learning rate 0.02" in shell.run("gpu logs 22")
        follow(shell, example)

    # The guide's script outlasts a limit that is too short for it, and repeats no epoch.
    shell = Terminal.of(hub, "ada")
    assert shell.json("status")["server"]["gpus"] is None
    shell.run("mkdir again; cd again; gpu run --time 24s --requeue ../resume.py")
    log = shell.run("gpu logs -f; gpu wait 25")
    assert "attempt 2" in log
    assert re.findall(r"^epoch (\d+)", log, re.MULTILINE) == [str(n) for n in range(1, 21)]


def test_where_jobs_are_off_it_says_so_and_still_looks_after_the_server(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub()
    hub.start("ada", {"gpu": 1})
    shell = Terminal.of(hub, "ada")

    assert "jobs are turned off" in shell.run("gpu run true", 1)
    assert "jobs are turned off" in shell.run("gpu jobs")
    assert "no time limit" in shell.run("gpu extend", 1)

    # At a keyboard, its user has time to think better of a release.
    screen, terminal = os.openpty()
    with os.fdopen(screen) as shown, os.fdopen(terminal, "w") as errors:
        release = subprocess.Popen(
            [shell.gpu, "release"], env=shell.env, stdout=subprocess.DEVNULL, stderr=errors
        )
        assert "press Ctrl-C" in shown.readline()
        release.send_signal(signal.SIGINT)
        assert release.wait() == 130
    assert shell.run("gpu status") == "Your server has 1 GPU.\n1 x GPU\n"
