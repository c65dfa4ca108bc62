"""A pod's container, run as a local process with the environment that Kubernetes would give it."""

import base64
import os
import re
import sysconfig
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from gpu_spawner.demo.api import Api
from gpu_spawner.demo.process import Process
from gpu_spawner.demo.stand_ins.gpus import driver_environment, home_of
from gpu_spawner.formats.kind import Json

_SERVICE_URL = "JUPYTERHUB_SERVICE_URL"
# Upstream's limits on a termination message that is taken from the log, and on a grace period.
_MESSAGE_LINES, _MESSAGE_BYTES = 80, 2048
_SHORTEST_GRACE = 2
_SINGLE_USER = "jupyterhub-singleuser"
# By default JupyterLab asks the internet for updates, extensions and news.
_OFFLINE = (
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.news_url=None",
)


class MissingReferenceError(Exception):
    """A Secret, a ConfigMap or a key that the container needs does not exist yet."""


def container_to_run(pod: Json) -> Json | None:
    """Return the container that really runs, if any: the one that is to serve a hub's user."""
    containers: list[Json] = pod["spec"]["containers"]
    for container in containers:
        if any(variable["name"] == _SERVICE_URL for variable in container.get("env", ())):
            return container
    return None


def address(pod: Json) -> str:
    """Return a loopback address of the pod's own, so that every notebook can use the same port."""
    first, second, third = uuid.UUID(pod["metadata"]["uid"]).bytes[:3]
    return f"127.{first % 254 + 1}.{second}.{third % 254 + 1}"


class Container:
    """Starts the container's command at once, and calls `on_exit` from a thread when it ends.

    Its home is in `directory`, and its log is `POD.log` beside that.
    """

    def __init__(
        self, api: Api, pod: Json, container: Json, directory: Path, on_exit: Callable[[], None]
    ) -> None:
        env = _environment(api, pod, container)
        name, home = pod["metadata"]["name"], home_of(pod, directory)
        self._shows_log = container.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        home.mkdir(parents=True, exist_ok=True)
        # Not under `home`: it holds sockets, whose paths are limited to about 100 bytes.
        self._runtime = tempfile.TemporaryDirectory(prefix="jupyter-")
        self._process = Process(
            name,
            _command(container, env),
            log=home.parent / f"{name}.log",
            cwd=home,
            env={
                "LANG": "C.UTF-8",
                **env,
                **driver_environment(api, pod, env),
                # This Python environment stands in for the image.
                "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
                "HOME": str(home),
                "JUPYTER_RUNTIME_DIR": self._runtime.name,
                _SERVICE_URL: _on_host(env[_SERVICE_URL], address(pod)),
            },
        )
        self._stopping = False
        threading.Thread(target=self._report_exit, args=[on_exit], daemon=True).start()

    @property
    def exit_status(self) -> int | None:
        return self._process.exit_status

    @property
    def termination_message(self) -> str:
        """The end of the log of a container that has failed, if it asks for that."""
        if not (self._shows_log and self.exit_status):
            return ""
        lines = self._process.log.read_bytes()[-_MESSAGE_BYTES:].splitlines(keepends=True)
        return b"".join(lines[-_MESSAGE_LINES:]).decode(errors="replace")

    def begin_stop(self, grace: float) -> None:
        """Send SIGTERM, and SIGKILL after `grace` seconds, without waiting.

        Only the first call counts. A later delete can shorten the period in the pod's metadata, but
        upstream's kubelet goes on waiting for the first (kubernetes/kubernetes#83916).
        """
        grace = max(grace, _SHORTEST_GRACE)
        if not self._stopping:
            self._stopping = True
            threading.Thread(target=self._process.stop, args=[grace], daemon=True).start()

    def remove(self) -> None:
        """Kill the process if it still runs. The home directory stays."""
        self._process.kill()
        self._runtime.cleanup()

    def _report_exit(self, on_exit: Callable[[], None]) -> None:
        self._process.wait()
        on_exit()


def _command(container: Json, env: dict[str, str]) -> list[str]:
    words = [*container.get("command", ()), *container.get("args", ())] or [_SINGLE_USER]
    command = [expand(word, env) for word in words]
    if Path(command[0]).name == _SINGLE_USER:
        command += _OFFLINE
        if os.geteuid() == 0:
            command.append("--allow-root")
    return command


def _on_host(url: str, host: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=f"{host}:{parts.port}" if parts.port else host).geturl()


def _environment(api: Api, pod: Json, container: Json) -> dict[str, str]:
    """Return a container's variables, with their references to other objects resolved."""
    env = _service_variables(api, pod)
    for source in container.get("envFrom", ()):
        if "secretRef" in source:
            data = _data(api, pod, "secret", source["secretRef"])
        else:
            data = _data(api, pod, "configmap", source["configMapRef"])
        env |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container.get("env", ()):
        if "valueFrom" not in variable:
            env[variable["name"]] = expand(variable.get("value", ""), env)
        elif (value := _value_from(api, pod, variable["valueFrom"])) is not None:
            env[variable["name"]] = value
    return env


def expand(text: str, env: Mapping[str, str]) -> str:
    """Replace `$(NAME)` where NAME is defined, and `$$` with `$`, as Kubernetes does."""
    return re.sub(
        r"\$\$|\$\(([^)]+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text
    )


def _value_from(api: Api, pod: Json, source: Json) -> str | None:
    match source:
        case {"secretKeyRef": reference}:
            return _key(api, pod, "secret", reference)
        case {"configMapKeyRef": reference}:
            return _key(api, pod, "configmap", reference)
        case {"fieldRef": {"fieldPath": path}}:
            return _field(pod, path)
    return None


def _key(api: Api, pod: Json, kind: str, reference: Json) -> str | None:
    value = _data(api, pod, kind, reference).get(reference["key"])
    if value is None and not reference.get("optional"):
        raise MissingReferenceError(f'{kind} "{reference["name"]}" has no key {reference["key"]}')
    return value


def _data(api: Api, pod: Json, kind: str, reference: Json) -> dict[str, str]:
    namespace, name = pod["metadata"]["namespace"], reference["name"]
    found = api.find(f"/api/v1/namespaces/{namespace}/{kind}s/{name}")
    if found is None and not reference.get("optional"):
        raise MissingReferenceError(f'{kind} "{name}" not found')
    data: dict[str, str] = (found or {}).get("data", {})
    if kind == "secret":
        return {key: base64.b64decode(value).decode() for key, value in data.items()}
    return data


def _field(pod: Json, path: str) -> str:
    if path in ("status.podIP", "status.podIPs"):
        return address(pod)
    if subscript := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path):
        return str(pod["metadata"].get(subscript[1], {}).get(subscript[2], ""))
    section, field = path.split(".")
    return str(pod[section].get(field, ""))


def _service_variables(api: Api, pod: Json) -> dict[str, str]:
    """Return the variables by which a container finds the API server and its own Services."""
    found = api.get("/api/v1/namespaces/default/services", fieldSelector="metadata.name=kubernetes")
    services = found["items"]
    if pod["spec"].get("enableServiceLinks", True):
        services += api.get(f"/api/v1/namespaces/{pod['metadata']['namespace']}/services")["items"]
    return {
        f"{service['metadata']['name']}_{suffix}".upper().replace("-", "_"): value
        for service in services
        if service["spec"].get("clusterIP", "None") != "None"
        for suffix, value in _by_suffix(service["spec"]["clusterIP"], service["spec"]["ports"])
    }


def _by_suffix(address: str, ports: list[Json]) -> Iterator[tuple[str, str]]:
    yield "service_host", address
    for port in ports:
        number, protocol = str(port["port"]), port["protocol"].lower()
        url, link = f"{protocol}://{address}:{number}", f"port_{number}_{protocol}"
        if port is ports[0]:
            yield from {"service_port": number, "port": url}.items()
        if "name" in port:
            yield f"service_port_{port['name']}", number
        yield link, url
        yield f"{link}_proto", protocol
        yield f"{link}_port", number
        yield f"{link}_addr", address
