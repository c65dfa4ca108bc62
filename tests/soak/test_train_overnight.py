"""The guide "Train overnight", followed in a server's terminal."""

import re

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
