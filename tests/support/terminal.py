"""A terminal in a user's server, with that server's own variables and the `gpu` command."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from gpu_spawner.formats.kind import Json
from tests.support.hub import HubDriver
from tests.support.waiting import PATIENCE

LAB = Path(__file__).parents[2] / "lab"
# What pip writes for a console script, but for the source as it is now.
_SCRIPT = """#!{python}
import sys
sys.path.insert(0, {lab!r})
from {module} import {function}
sys.exit({function}())
"""


class Terminal:
    def __init__(self, env: dict[str, str]) -> None:
        self.home = Path(env["HOME"])
        self.gpu = self.home / ".local" / "bin" / "gpu"
        self.env = env | {"PATH": os.pathsep.join([str(self.gpu.parent), env["PATH"]])}
        entry = tomllib.loads((LAB / "pyproject.toml").read_text())["project"]["scripts"]["gpu"]
        module, function = entry.split(":")
        script = _SCRIPT.format(
            python=sys.executable, lab=str(LAB), module=module, function=function
        )
        self.gpu.parent.mkdir(parents=True, exist_ok=True)
        self.gpu.write_text(script)
        self.gpu.chmod(0o755)

    @classmethod
    def of(cls, hub: HubDriver, user: str, server: str = "") -> "Terminal":
        """It waits for the server, which must be a fake one."""
        return cls(hub.request("GET", hub.wait_until_ready(user, server)["url"]).json())

    def start(self, script: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            ["bash", "-c", script],
            cwd=self.home,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, script: str, status: int = 0) -> str:
        """Return what it prints, with its remarks last."""
        return finish(self.start(script), status)

    def json(self, arguments: str, status: int = 0) -> Json:
        command, _, rest = arguments.partition(" ")
        return json.loads(self.run(f"gpu {command} -o json {rest} 2>/dev/null", status))


def finish(process: subprocess.Popen[str], status: int = 0) -> str:
    __tracebackhide__ = True
    try:
        printed = "".join(process.communicate(timeout=2 * PATIENCE))
    finally:
        process.kill()
    print(f"$ {process.args[-1]}\n{printed}")
    assert process.returncode == status, printed
    return printed
