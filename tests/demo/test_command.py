"""`gpu-spawner demo`, run as a user runs it."""

import base64
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import datetime
from itertools import takewhile
from zoneinfo import ZoneInfo

import psutil
import pytest
import requests

from gpu_spawner.cli.demo import demo as demo_command
from gpu_spawner.demo import binaries
from gpu_spawner.demo.api import Api
from gpu_spawner.demo.binaries import CHANNEL_VARIABLE
from gpu_spawner.demo.process import LOOPBACK, free_ports
from gpu_spawner.demo.stand_ins import machines
from tests.support.processes import working_in
from tests.support.waiting import eventually


def command(directory, port, before="pass", args=()):
    program = f"{before}; from gpu_spawner.cli.demo import demo; demo()"
    options = [f"--dir={directory}", f"--port={port}", "--no-browser", *args]
    return [sys.executable, "-c", program, *options]


@pytest.fixture
def fail(tmp_path):
    """Run a demo that cannot start, with nothing cached. Return its exit status and its message."""
    spare_port, closed_port = free_ports(2)
    env = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        CHANNEL_VARIABLE: f"http://{LOOPBACK}:{closed_port}/channel",
        "NO_PROXY": LOOPBACK,
    }

    def run(directory=tmp_path / "demo", port=spare_port, before="pass", args=()):
        result = subprocess.run(
            command(directory, port, before, args),
            env=env,
            capture_output=True,
            text=True,
            timeout=60,
        )
        [message] = result.stderr.splitlines()
        return result.returncode, message

    return run


def test_a_taken_port_is_found_before_anything_is_downloaded_or_written(fail, tmp_path):
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        status, message = fail(port=port)

    assert status == 2
    assert f"port {port}" in message
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_not_a_directory(fail, tmp_path):
    (tmp_path / "file").touch()

    status, message = fail(directory=tmp_path / "file")

    assert status == 2
    assert "--dir" in message


@pytest.mark.parametrize(
    ("content", "said"), [(None, "No such file"), ("hub:\n  - config: {", "is not Python")]
)
def test_bad_config_is_found_before_anything_starts(fail, tmp_path, content, said):
    if content:
        (tmp_path / "site.py").write_text(content)

    status, message = fail(args=[f"--config={tmp_path / 'site.py'}"])

    assert status == 2
    assert "site.py" in message
    assert said in message
    assert not (tmp_path / "demo").exists()


def test_a_failed_download_is_one_line_and_is_not_cached(fail, tmp_path):
    status, message = fail()

    assert status == 1
    assert "download" in message
    assert list(tmp_path.rglob(".finished")) == []


def test_an_unsupported_platform_is_one_line(fail):
    status, message = fail(before="import platform; platform.system = lambda: 'Darwin'")

    assert status == 1
    assert "needs Linux, but this is Darwin" in message


def test_a_missing_extra_is_one_line(fail):
    status, message = fail(before="import sys; sys.modules['rattler'] = None")

    assert status == 1
    assert "pip install '.[demo]'" in message


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("", False),
        ("--department", True),
        ("--department --empty", False),
        ("--empty --department", True),
    ],
)
def test_the_last_of_department_and_empty_wins(flags, chosen):
    assert demo_command.make_context("demo", flags.split()).params["with_department"] is chosen


@pytest.mark.soak
def test_the_demo_serves_a_notebook_on_loopback_and_sigint_leaves_nothing(tmp_path):
    [port] = free_ports(1)
    announcement = tmp_path / "demo.json"
    (tmp_path / "first.py").write_bytes(b"\xef\xbb\xbfc.Spawner.environment = {'A': '1'}\r\n")
    (tmp_path / "second.py").write_text("c.Spawner.environment['A'] += '2'")
    args = [f"--config={tmp_path / name}" for name in ("first.py", "second.py")]
    with subprocess.Popen(
        command(tmp_path, port, args=args), stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            eventually(lambda: announcement.exists() or demo.poll() is not None, timeout=600)
            connection = json.loads(announcement.read_text())
            with Api(connection["kubeconfig"]) as api:
                nodes = api.get("/api/v1/nodes")["items"]
                [pool] = api.get(machines.path("machinesets"))["items"]
                subtrees = api.get("/apis/ibm.com/v1/quotasubtrees")["items"]
                settings = api.get("/api/v1/namespaces/default/configmaps/gpu-spawner")["data"]
            start_server(connection)
            with Api(connection["kubeconfig"]) as api:
                [secret] = api.get("/api/v1/namespaces/default/secrets")["items"]
            (tmp_path / "demo-homes/default/jupyter-admin/gpu-busy").touch()
            eventually(lambda: gpu_use(connection).get("busy") == 0.9)
            models = deploy_models(connection, tmp_path)
            addresses = addresses_in_use(psutil.Process(demo.pid))
        finally:
            demo.send_signal(signal.SIGINT)
        output, _ = demo.communicate(timeout=60)

    gpus = sorted(node["status"]["allocatable"].get("nvidia.com/gpu", "0") for node in nodes)
    assert gpus == ["0", "0", "2", "4"]
    assert (subtrees, settings) == ([], {"idleNodeTimeout": "20s"})
    assert b"12" in map(base64.b64decode, secret["data"].values())
    assert pool["spec"]["replicas"] == 0
    assert "fits created" in models.stdout
    assert "ClusterServingRuntime triton allows at most 2" in models.stderr
    assert {address.is_loopback for address in addresses} == {True}
    assert all(text in output for text in (connection["url"], "no isolation", "only numbers"))
    assert demo.returncode == 0
    assert working_in(tmp_path) == []
    assert not announcement.exists()


@pytest.mark.soak
@pytest.mark.parametrize(("flags", "idle_timeout"), [([], 300), (["--idle-timeout=0"], 0)])
def test_the_department_takes_a_users_config_and_idle_timeout(tmp_path, flags, idle_timeout):
    [port] = free_ports(1)
    announcement, seen = tmp_path / "demo.json", tmp_path / "idle-timeout"
    (tmp_path / "site.py").write_text(
        "c.JupyterHub.load_groups = {'vision': {'users': ['ada']}}\n"
        f"with open({str(seen)!r}, 'w') as file: file.write(str(c.GPUSpawner.gpu_idle_timeout))"
    )
    args = ["--department", f"--config={tmp_path / 'site.py'}", *flags]
    with subprocess.Popen(
        command(tmp_path, port, args=args),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TZ": "Asia/Tokyo"},
    ) as demo:
        try:
            # The welcome comes just after demo.json, and its last line says how to stop.
            output = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            connection = json.loads(announcement.read_text())
            groups = {one["name"]: one["users"] for one in hub_api(connection, "groups")}
            [lesson] = hub_api(connection, "gpus/reservations")
            budgets = {one["name"]: one["hours"] for one in hub_api(connection, "gpus/budgets")}
        finally:
            demo.send_signal(signal.SIGINT)
        demo.communicate(timeout=60)

    assert (groups["vision"], len(groups["ml-101"])) == (["ada"], 30)
    assert seen.read_text() == str(idle_timeout)
    assert budgets == {"grant": 500, "homework": 20}
    assert (lesson["gpus"], lesson["weekly"], lesson["time_zone"]) == (30, True, "Asia/Tokyo")
    assert lesson["starts_at"] <= time.time() + 6 * 60
    opens = datetime.fromtimestamp(lesson["starts_at"], ZoneInfo("Asia/Tokyo"))
    assert all(text in output for text in (f"{opens:%H:%M} JST", "student1", "--empty"))
    assert demo.returncode == 0
    assert working_in(tmp_path) == []


def hub_api(connection, path):
    with requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = f"token {connection['token']}"
        return session.get(f"{connection['url']}/hub/api/{path}", timeout=60).json()


def deploy_models(connection, directory):
    kubectl = [binaries.install() / "kubectl", f"--cache-dir={directory / 'kubectl-cache'}"]
    apply = ["--kubeconfig", connection["kubeconfig"], "apply", "-f", "demo-state/models"]
    return subprocess.run([*kubectl, *apply], cwd=directory, capture_output=True, text=True)


def start_server(connection):
    with requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = f"token {connection['token']}"
        user = f"{connection['url']}/hub/api/users/admin"
        session.post(
            f"{user}/server", json={"gpu": 1, "gpu_model": "NVIDIA-L4"}, timeout=60
        ).raise_for_status()
        eventually(lambda: session.get(user, timeout=60).json()["server"], timeout=120)


def gpu_use(connection):
    return hub_api(connection, "gpu/server/admin/")["use"] or {}


def addresses_in_use(parent):
    pids = {process.pid for process in [parent, *parent.children(recursive=True)]}
    return {
        ipaddress.ip_address(end.ip)
        for connection in psutil.net_connections()
        if connection.pid in pids
        for end in (connection.laddr, connection.raddr)
        if end
    }
