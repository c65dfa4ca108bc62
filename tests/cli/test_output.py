"""Users' text stays text in whatever a command prints."""

import csv
import io
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.history import store
from tests.support import serving
from tests.support.dispatcher import reaches
from tests.support.history import past_run
from tests.support.manifests import wrapper

# It sets the window's title, clears the screen in two ways, and writes over and across its line.
NAME = "é\x1b]0;x\x07\x1b[2J\x9b2J\r\x7f\u202e!"
SHOWN = r"é\u001b]0;x\u0007\u001b[2J\u009b2J\u000d\u007f\u202e!"
COMMAND = [sys.executable, "-m", "gpu_spawner.cli"]


@pytest.fixture
def db(tmp_path):
    path = str(tmp_path / "history.sqlite")
    store.open(path, create=True).write([past_run(user=NAME), past_run(user="a\nforged")])
    return f"--db={path}"


def printed(*args, **env):
    output = CliRunner().invoke(main, args, env=env, catch_exceptions=False).output
    assert output.replace("\n", "").isprintable()
    return output


def test_tables_csv_and_sentences_show_the_escapes_and_json_keeps_the_name(db):
    table = printed("usage", db, "--by=user")
    assert SHOWN in table
    assert r"a\u000aforged" in table
    assert len({len(row) for row in table.splitlines()}) == 1, "the columns stay in line"
    users = {row["user"] for row in csv.DictReader(io.StringIO(printed("usage", db, "--runs")))}
    assert users == {SHOWN, "a\nforged"}
    rows = json.loads(printed("usage", db, "--by=user", "-o", "json"))
    assert {row["name"] for row in rows} == {NAME, "a\nforged"}
    assert f'Erased 1 run of "{SHOWN}"' in printed("erase", db, NAME)


def test_a_manifest_keeps_its_values():
    runtime = serving.runtime("2")
    runtime["metadata"]["annotations"]["note"] = "é\u202e!"
    rendered = serving.run("render", [runtime], "--gpus=1").stdout
    assert yaml.safe_load(rendered)["metadata"]["annotations"]["note"] == "é\u202e!"


def test_a_log_record_is_one_line():
    script = (
        "import logging, sys; from gpu_spawner.cli import output;"
        "output.log_as('test'); logging.info('%s', sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", script, f"{NAME}\nforged"], capture_output=True)
    assert done.stderr.decode().endswith(f"test] {SHOWN}\\u000aforged\n")


def on_a_terminal(kubeconfig, *args, until):
    ours, theirs = pty.openpty()
    env = {"KUBECONFIG": str(kubeconfig), "TERM": "xterm", "COLUMNS": "200", "LANG": "C.UTF-8"}
    with subprocess.Popen([*COMMAND, *args], env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        seen = b""
        # Reading fails once the command has ended.
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while until.encode() not in seen:
                seen += terminal.read(65536)
        process.kill()
    return seen.decode(errors="ignore")


def test_a_terminal_gets_our_styles_and_none_of_a_users(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    cluster.create(wrapper("holder", annotations={"hub.jupyter.org/username": NAME}))
    start_dispatcher()
    reaches(cluster, "holder", running=1)
    env = {"KUBECONFIG": str(cluster.kubeconfig)}

    assert SHOWN in printed("status", **env)
    assert json.loads(printed("status", "-o", "json", **env))["holders"][0]["user"] == NAME
    assert f'Did you mean "{SHOWN}"' in printed("explain", NAME[:-1], **env)

    screen = on_a_terminal(cluster.kubeconfig, "status", "--watch", until="Line")
    assert SHOWN in screen, screen
    assert "\x1b[1mHolders" in screen
    assert re.sub(r"\x1b\[(\d*m|\?25l)|\r\n", "", screen).isprintable()
