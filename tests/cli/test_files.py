"""What every command that takes -f does with its files, and with names that a locale lacks."""

import os
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.support import serving
from tests.support.manifests import GPU, quota, wrapper

COMMANDS = ["simulate", "serving options", "serving check", "serving render --gpus=1"]


def run(command, file, content=None):
    return CliRunner().invoke(main, [*command.split(), "-f", str(file)], input=content)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("content", ["", " \n", "# to do\n", "---\n---\n", "\ufeff", "null"])
def test_an_empty_file_is_named(tmp_path, command, content):
    (path := tmp_path / "none.yaml").write_bytes(content.encode())
    for file, name in ((path, path), ("-", "standard input")):
        result = run(command, file, content)
        assert result.exit_code == 2
        assert result.stderr.startswith(f"Error: {name}: it is empty.")


@pytest.mark.parametrize("content", ["", "\n"])
def test_so_is_an_empty_json_file(tmp_path, content):
    (path := tmp_path / "none.json").write_text(content)
    assert "none.json: it is empty." in run("simulate", path).stderr


def test_a_fault_in_json_is_placed(tmp_path):
    (path := tmp_path / "bad.json").write_text("[\n# note\n]")
    assert "bad.json: line 2, column 1: not valid JSON" in run("simulate", path).stderr


def test_a_list_of_nothing_is_not_an_empty_file():
    assert run("simulate", "-", "kind: List\nitems: []").exit_code == 0


def test_files_that_were_joined_with_no_separator_do_not_lose_an_object():
    result = run("simulate", "-", yaml.safe_dump(wrapper("a")) + yaml.safe_dump(wrapper("b")))
    assert result.exit_code == 2
    assert "put a line of --- between objects" in result.stderr


@pytest.mark.parametrize("command", COMMANDS[1:])
def test_a_mistyped_runtime_is_not_passed_over_in_silence(command):
    objects = [serving.runtime() | {"kind": "ServingRuntimes"}, serving.service()]
    said = run(command, "-", yaml.safe_dump_all(objects)).stderr
    assert "passed over: ServingRuntimes" in said
    assert "no runtime" in said


def test_simulate_warns_of_quota_that_cannot_do_what_was_meant():
    objects = [nodes.manifest("n", gpus=1), *quota(1, {"default": {"nvidia.com/A100": 2}})]
    result = run("simulate", "-", yaml.safe_dump_all(objects))
    assert result.exit_code == 0
    assert 'under "root" add up to 2 nvidia.com/A100' in result.stderr
    assert f'limits nothing. Did you mean "{GPU}"?' in result.stderr


@pytest.mark.parametrize(
    ("command", "encoding", "shown"),
    [("simulate", "ascii", rb"\u6a21"), ("serving render --gpus=1", "latin-1", "模".encode())],
)
def test_a_name_that_the_locale_lacks_is_escaped_in_a_table_and_kept_in_a_manifest(
    command, encoding, shown
):
    done = subprocess.run(
        [sys.executable, "-m", "gpu_spawner.cli", *command.split(), "-f", "-"],
        input=yaml.safe_dump_all([wrapper("模"), serving.runtime("1", name="模")]).encode(),
        env=os.environ | {"PYTHONIOENCODING": encoding},
        capture_output=True,
        check=True,
    )
    assert shown in done.stdout
