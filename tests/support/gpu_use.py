"""The two sources of GPU use: a server's own reports, and a real Prometheus."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import requests
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.api import Api
from gpu_spawner.demo.process import LOOPBACK
from gpu_spawner.demo.prometheus import Prometheus
from gpu_spawner.demo.stand_ins import gpus
from gpu_spawner.demo.stand_ins.nvml.sitecustomize import BUSY_FILE
from tests.support import fake_notebook
from tests.support.waiting import eventually

#: A line of hub config, for servers that measure their own GPUs.
REPORTING = f"c.Spawner.cmd = {fake_notebook.REPORTING_COMMAND!r}"


def environment_of(hub, user, server=""):
    """That of a fake server, which has its home and its token."""
    return hub.request("GET", hub.wait_until_ready(user, server)["url"]).json()


def set_gpu(hub, user, state):
    """`state` is how many per cent busy the server's driver says that it is, or "lost"."""
    Path(environment_of(hub, user)["HOME"], BUSY_FILE).write_text(str(state))


def doctor_says(cluster, result, *args, check="prometheus"):
    """The message of this check, once it has this result."""

    def said():
        env = {"KUBECONFIG": str(cluster.kubeconfig)}
        rows = json.loads(CliRunner().invoke(main, ["doctor", "-o", "json", *args], env=env).stdout)
        return next((row for row in rows if (row["check"], row["result"]) == (check, result)), None)

    return eventually(said)["message"]


class GpuUse(gpus.Exporter):
    """Every running GPU pod is idle until `make_busy`. While `silent`, there are no samples."""

    silent = False
    prometheus: Prometheus

    @property
    def hub_config(self) -> str:
        return f"c.GPUSpawner.prometheus_url = {self.prometheus.url!r}\n"

    def make_busy(self, namespace: str, pod_name: str, percent: int = 90) -> None:
        """0 makes it idle again."""
        path = self.busy_file({"metadata": {"namespace": namespace, "name": pod_name}})
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(percent))

    def collect(self):
        return [] if self.silent else super().collect()


@contextmanager
def measured(api: Api, directory: Path) -> Iterator[GpuUse]:
    use = GpuUse(api, directory / "homes")
    with gpus.serving(use) as job, Prometheus(directory, [job]) as use.prometheus:
        yield use


@contextmanager
def managed_prometheus(url: str, token: str) -> Iterator[str]:
    """The Prometheus at `url` as Google's is: it wants a token, and no regex on `__name__`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            if self.headers["Authorization"] != f"Bearer {token}":
                status, body = 403, b""
            elif re.search(r"__name__\s*[=!]~", form["query"]):
                status, body = 400, b'{"error": "=~ is an unsupported matchtype for __name__"}'
            else:
                with requests.Session() as session:
                    session.trust_env = False
                    answer = session.post(url + self.path, form, timeout=30)
                status, body = answer.status_code, answer.content
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body)

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()
