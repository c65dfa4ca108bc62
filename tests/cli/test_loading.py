"""A command imports only what it needs."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main

SLOW = {"jupyterhub", "kubernetes_asyncio", "rich", "sqlalchemy"}
SCRIPT = """
import sys
from gpu_spawner.cli import main
main([sys.argv[1], "--help"], standalone_mode=False)
print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    ("command", "needs"),
    [("crds", set()), ("dispatcher", {"kubernetes_asyncio"}), ("simulate", {"rich"})],
)
def test_a_command_does_not_load_the_libraries_of_the_others(command, needs):
    ran = subprocess.run([sys.executable, "-c", SCRIPT, command], capture_output=True, check=True)
    assert SLOW & set(ran.stderr.decode().split()) == needs


def test_a_mistyped_command_is_bad_usage():
    ran = CliRunner().invoke(main, ["stauts"])
    assert (ran.exit_code, "No such command" in ran.stderr) == (2, True)
