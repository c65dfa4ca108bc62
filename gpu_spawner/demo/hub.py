"""A real JupyterHub and its proxy on loopback, configured by the drop-in files."""

import itertools
import os
import secrets
import sys
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path

from gpu_spawner.demo import binaries
from gpu_spawner.demo.control_plane import write_private
from gpu_spawner.demo.errors import DemoError
from gpu_spawner.demo.process import LOOPBACK, Component, Process, answers, free_ports, is_listening

ADMIN = "admin"

_GRACE_SECONDS = 20
# What Zero to JupyterHub does with its own jupyterhub_config.d.
_LOAD_DROP_INS = """
from pathlib import Path

for drop_in in sorted(Path({directory!r}).glob("*.py")):
    exec(compile(drop_in.read_text(), drop_in, "exec"))
"""


class Hub(Component):
    """Runs for one `with` block. Any name may log in with `password`; `token` is the admin's.

    `config` is Python that runs after the drop-in files, and `env` adds to its environment.
    `drop_ins` is the directory of those files, if they are not to be this package's own.
    `run` starts the hub's process.
    As in Zero to JupyterHub, the proxy is a separate process and stays up while the hub restarts.
    """

    def __init__(
        self,
        directory: Path,
        kubeconfig: Path,
        namespace: str,
        *,
        port: int | None = None,
        config: str = "",
        env: Mapping[str, str] | None = None,
        drop_ins: Path | None = None,
        python: Path = Path(sys.executable),
        run: Callable[..., Process] = Process,
    ) -> None:
        super().__init__(directory)
        self.config = config
        self.env = env or {}
        self.drop_ins = drop_ins
        self.log = self.directory / "jupyterhub.log"
        self.token = secrets.token_hex(16)
        self.password = secrets.token_hex(8)
        spare_port, self._hub_port, self._proxy_api_port = free_ports(3)
        self._port = port or spare_port
        self.url = f"http://{LOOPBACK}:{self._port}"
        self._namespace = namespace
        self._python, self._run_hub = python, run
        self._base_env = {
            "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),
            "LANG": "C.UTF-8",
            "KUBECONFIG": str(kubeconfig.absolute()),
        }
        self._proxy_token = secrets.token_hex(16)
        self._hub: Process | None = None

    def start(self) -> None:
        """Start a stopped hub on the same database and ports. It reads its attributes afresh."""
        assert self._hub is None, "the hub is already running"
        config_file = write_private(self.directory / "jupyterhub_config.py", self._config_text())
        command = [str(self._python), "-m", "jupyterhub", f"--config={config_file}"]
        env = {**self._base_env, **self.env}
        self._hub = self._run_hub("JupyterHub", command, log=self.log, env=env)
        looks = itertools.count()

        def is_ready() -> bool:
            # A request that comes too soon costs the proxy a stack trace. We still send a few,
            # since `config` may have moved the hub's port.
            is_due = is_listening(self._hub_port) or not next(looks) % 20
            # Through the proxy, so that the hub's route is known to be in place too.
            return is_due and answers(self._port, "/hub/health")

        self._hub.wait_until(is_ready)

    def stop(self) -> None:
        """Let the hub shut down, with SIGTERM."""
        if self._hub:
            self._hub.stop(_GRACE_SECONDS)
            self._hub = None

    def kill(self) -> None:
        """End the hub and its managed services with SIGKILL, as when its container dies."""
        if self._hub:
            self._hub.kill()
            self._hub = None

    def check(self) -> None:
        """Raise `DemoError` if the hub or the proxy has ended by itself."""
        self._proxy.check()
        if self._hub:
            self._hub.check()

    def _launch(self) -> None:
        programs = binaries.install()
        command: list[str | Path] = [
            programs / "node",
            programs / "configurable-http-proxy",
            f"--ip={LOOPBACK}",
            f"--port={self._port}",
            f"--api-ip={LOOPBACK}",
            f"--api-port={self._proxy_api_port}",
            f"--error-target=http://{LOOPBACK}:{self._hub_port}/hub/error",
        ]
        env = {"CONFIGPROXY_AUTH_TOKEN": self._proxy_token}
        self._proxy = self._run("The hub's proxy", command, "proxy.log", **env)
        self._proxy.wait_until(lambda: is_listening(self._proxy_api_port))
        self._stack.callback(self.kill)
        self.start()

    def _config_text(self) -> str:
        settings = {
            "JupyterHub.bind_url": self.url,
            "JupyterHub.hub_ip": LOOPBACK,
            "JupyterHub.hub_port": self._hub_port,
            "JupyterHub.allow_named_servers": True,
            "JupyterHub.api_tokens": {self.token: ADMIN},
            "JupyterHub.authenticator_class": "dummy",
            "DummyAuthenticator.password": self.password,
            "Authenticator.allow_all": True,
            "Authenticator.admin_users": {ADMIN},
            "ConfigurableHTTPProxy.should_start": False,
            "ConfigurableHTTPProxy.api_url": f"http://{LOOPBACK}:{self._proxy_api_port}",
            "ConfigurableHTTPProxy.auth_token": self._proxy_token,
            "KubeSpawner.namespace": self._namespace,
            # JupyterLab can take over a minute to answer on a small, busy machine.
            "Spawner.http_timeout": 90,
        }
        return "\n".join(
            [
                *(f"c.{name} = {value!r}" for name, value in settings.items()),
                _LOAD_DROP_INS.format(directory=str(self.drop_ins or _drop_in_directory())),
                self.config,
            ]
        )


def _drop_in_directory() -> Path:
    directory = Path(str(resources.files("gpu_spawner") / "hub" / "config.d"))
    # Without them the hub would fall back to starting servers as this machine's own accounts.
    if not any(directory.glob("*.py")):
        raise DemoError(f"{directory} has no config files. Install from a clone with symlinks on.")
    return directory
