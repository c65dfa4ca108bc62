"""The hub's own dispatcher reaches the cluster in whatever way the hub does."""

import json
import select
import socket
import socketserver
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import yaml

from gpu_spawner.demo.process import LOOPBACK, free_ports
from gpu_spawner.kube import credentials
from gpu_spawner.kube.client import ApiError, Client
from tests.support.waiting import eventually

PLUGIN = """
import json, os
status = {"token": os.environ["AWS_SESSION_TOKEN"]}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential",
                  "status": status}))
"""


@contextmanager
def proxy(asked_for, real):
    """An HTTPS proxy on loopback, through which the port `asked_for` leads to the port `real`."""

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            near = self.request
            if not near.recv(65536).startswith(f"CONNECT {LOOPBACK}:{asked_for} ".encode()):
                return
            with socket.create_connection((LOOPBACK, real)) as far, suppress(ConnectionError):
                near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                while data := (ready := select.select([near, far], [], [])[0][0]).recv(65536):
                    (far if ready is near else near).sendall(data)

    with socketserver.ThreadingTCPServer((LOOPBACK, 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_address[1]}"
        finally:
            server.shutdown()


def rewritten(cluster, path, server, user=None):
    """The cluster's kubeconfig, with no authority."""
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["clusters"][0]["cluster"] = {"server": server}
    config["users"][0]["user"] = user or config["users"][0]["user"]
    path.write_text(json.dumps(config))
    return path


def test_the_dispatcher_uses_the_hubs_proxy_plugin_and_settings(cluster, start_hub, tmp_path):
    wrong, behind_proxy = free_ports(2)
    token = cluster.plane.tokens["admin"]
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", PLUGIN],
    }
    path = rewritten(cluster, tmp_path / "config", f"https://{LOOPBACK}:{wrong}", {"exec": plugin})
    with proxy(behind_proxy, int(cluster.plane.url.rpartition(":")[2])) as url:
        # These lines come after the drop-in file's call to configure.
        hub = start_hub(
            f"""
            c.KubeSpawner.k8s_api_host = "https://{LOOPBACK}:{behind_proxy}"
            c.KubeSpawner.k8s_api_ssl_ca_cert = "{cluster.plane.directory / "apiserver.crt"}"
            """,
            kubeconfig=path,
            env={"HTTPS_PROXY": url, "AWS_SESSION_TOKEN": token},
        )
        eventually(lambda: "Dispatching in namespaces" in hub.log())
        assert cluster.get("Lease", "gpu-spawner")
    assert token.encode() not in (hub.process.directory / "jupyterhub.sqlite").read_bytes()


async def test_verification_is_off_only_if_the_hub_turned_it_off(cluster, tmp_path, monkeypatch):
    path = rewritten(cluster, tmp_path / "config", cluster.plane.url)

    async def resources(verify):
        monkeypatch.setenv(credentials.OVERRIDES["verify_ssl"], str(verify))
        async with await Client.connect(path) as client:
            return await client.resources("v1")

    assert await resources(verify=False)
    with pytest.raises(ApiError, match="certificate verify failed"):
        await resources(verify=True)


async def test_a_missing_authority_is_named(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv(credentials.OVERRIDES["ssl_ca_cert"], str(tmp_path / "gone"))
    with pytest.raises(credentials.NoCluster, match=r"gone\. Correct k8s_api_ssl_ca_cert"):
        await credentials.load(cluster.kubeconfig)
