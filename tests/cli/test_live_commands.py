"""`status`, `explain` and `doctor`, and the dispatcher's own port."""

import json
import subprocess
import sys

import pytest
import requests
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.process import free_ports
from tests.support.dispatcher import published, reaches
from tests.support.manifests import GPU, model, quota, subtree, wrapper


def run(kubeconfig, *args):
    return CliRunner().invoke(main, args, env={"KUBECONFIG": str(kubeconfig)})


def checks(kubeconfig):
    result = run(kubeconfig, "doctor", "-o", "json")
    failed = {
        row["check"]: row["message"]
        for row in json.loads(result.stdout)
        if row["result"] == "failed"
    }
    assert result.exit_code == bool(failed)
    return failed


def test_status_and_explain_show_who_holds_and_who_waits(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2, labels=model("T4"))
    cluster.add_node("cpu")
    user = {"hub.jupyter.org/username": "[red]ada"}
    cluster.create_all(
        *quota(4, {"default": 1}),
        wrapper("holder", gpus=2, priority=1),
        wrapper("next", annotations=user),
    )
    (port,) = free_ports(1)
    start_dispatcher("--port", str(port))
    reaches(cluster, "holder", running=1)
    published(cluster, ["next"])

    seen = json.loads(run(cluster.kubeconfig, "status", "-o", "json").stdout)
    assert seen["nodes"] == [
        {"name": "gpu", "model": "T4", "title": "T4", "total": 2, "used": 2, "in_service": True}
    ]
    assert [(one["name"], one["nodes"], one["team"]) for one in seen["holders"]] == [
        ("holder", ["gpu"], "default")
    ]
    assert [(one["user"], one["position"]) for one in seen["line"]] == [("[red]ada", 1)]
    table = run(cluster.kubeconfig, "status").stdout
    assert "2 of 1 (1 borrowed)" in table
    assert "[red]ada" in table
    env = {"KUBECONFIG": str(cluster.kubeconfig)}
    assert "#" * 12 + " 2 of 2" in CliRunner("ascii").invoke(main, ["status"], env=env).stdout

    why = " ".join(run(cluster.kubeconfig, "explain", "[red]ada").stdout.split())
    assert f"cpu has no {GPU} gpu has 0 {GPU} free, of the 1 needed" in why
    assert f"once this has ended: AppWrapper {cluster.namespace}/holder." in why
    mistyped = run(cluster.kubeconfig, "explain", "nxt")
    assert (mistyped.exit_code, 'Did you mean "next"?' in mistyped.stderr) == (2, True)

    assert checks(cluster.kubeconfig) == {}
    metrics = requests.get(f"http://127.0.0.1:{port}/metrics").text
    assert f'gpu_spawner_quota_used{{node="default",resource="{GPU}",tree="teams"}} 2.0' in metrics
    assert "gpu_spawner_admission_wait_seconds_count 1.0" in metrics

    command = [sys.executable, "-m", "gpu_spawner.cli", "status", "--watch", "-o", "json"]
    with subprocess.Popen(
        command, env={"KUBECONFIG": cluster.kubeconfig}, stdout=subprocess.PIPE
    ) as watch:
        lines = map(json.loads, watch.stdout)
        assert next(lines)["line"]
        cluster.delete("AppWrapper", "holder")
        assert next(one for one in lines if not one["line"])["holders"][0]["name"] == "next"
        watch.kill()


def test_doctor_gives_the_fix_for_each_failure(cluster):
    cluster.create_all(*quota(1, {"default": 1}), subtree("orphan", {"lost": 1}, "rot"))
    failed = checks(cluster.kubeconfig)
    assert failed.keys() == {"dispatcher", "gpu-nodes", "quota"}
    assert "device plugin" in failed["gpu-nodes"]
    assert 'Did you mean "root"?' in failed["quota"]
    assert "nodes" in checks(cluster.kubeconfig_for())["access"]

    cluster.add_node("gpu", gpus=1)
    cluster.create_all(subtree("more", {"vision": {GPU: 1, "nvidia.com/A100": 0}}, "root"))
    rows = json.loads(run(cluster.kubeconfig, "doctor", "-o", "json").stdout)
    warned = " ".join(row["message"] for row in rows if row["result"] == "warning")
    assert f'under "root" add up to 2 {GPU}, but it has 1' in warned
    assert 'no node or pool has "nvidia.com/A100"' in warned


@pytest.mark.parametrize("command", [["status"], ["explain", "x"], ["doctor"]], ids=lambda c: c[0])
def test_no_cluster_gets_one_line_with_the_fix(cluster, tmp_path, command):
    closed = tmp_path / "closed"
    closed.write_text(
        cluster.kubeconfig.read_text().replace(
            cluster.plane.url, f"https://127.0.0.1:{free_ports(1)[0]}"
        )
    )
    cases = {tmp_path / "none": "Set KUBECONFIG", closed: "did not answer"}
    if command != ["doctor"]:
        cases[cluster.kubeconfig_for()] = "Grant list" if command == ["status"] else "doctor"
    for kubeconfig, words in cases.items():
        result = run(kubeconfig, *command)
        assert (result.exit_code, len(result.output.splitlines())) == (1, 1)
        assert words in result.stderr
