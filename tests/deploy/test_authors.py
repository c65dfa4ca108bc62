"""With the chart and no settings, what an author may claim beside a real hub."""

import json
import subprocess

from gpu_spawner.demo.process import free_ports
from tests.deploy.helm import STOCK_RULES, Release, hub_entry
from tests.support.dispatcher import reaches, status
from tests.support.manifests import pod, quota, wrapper
from tests.support.waiting import eventually

HUB_LABEL, TEAM = "gpu-spawner/hub", "ML Lab, 東京 100%"
HUB = f"""
gpu_spawner.hub.configure(c, dispatcher=False)
c.GPUSpawner.teams = [{TEAM!r}]
c.GPUSpawner.queue_priority = 5
"""


def test_only_a_hub_may_claim_any_team_and_priority(cluster, start_hub, tmp_path):
    def errors(*args, manifest=None):
        """Of an author who has every right."""
        command = [cluster.plane.kubectl, f"--kubeconfig={cluster.kubeconfig}", "--as=eve"]
        command += ["--as-group=system:masters", f"--cache-dir={tmp_path / 'cache'}", *args]
        return subprocess.run(
            command, input=json.dumps(manifest), capture_output=True, text=True
        ).stderr

    def create(manifest, *flags):
        return errors("create", "--validate=false", "-f-", *flags, manifest=manifest)

    def work(name, namespace, labels=(), **fields):
        manifest = wrapper(name, **fields)
        manifest["metadata"] |= {"namespace": namespace, "labels": dict(labels)}
        return manifest

    jhub, batch = cluster.namespace, f"{cluster.namespace}-batch"
    cluster.ensure_namespace(batch)
    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(8, {TEAM: 1, batch: 1, "default": 1}, hard=[TEAM]))
    kubeconfig, release = cluster.kubeconfig_for(STOCK_RULES), Release(cluster, tmp_path)
    release.install(
        {
            "hubs": [hub_entry(kubeconfig, jhub)],
            "dispatcher": {"namespaces": [batch]},
            "settings": {"batchTimeLimit": "1h"},
        }
    )
    with release.run("dispatcher", *free_ports(1)):
        hub = start_hub(HUB, kubeconfig=kubeconfig, env=release.env)
        hub.start("ada", {"gpu": 1})
        hub.wait_until_ready("ada")
        server = status(cluster, "jupyter-ada")
        assert (server["team"], server["systempriority"]) == (TEAM, 5)
        assert "timeLimit" not in server["terms"]

        copied = {
            HUB_LABEL: cluster.get("AppWrapper", "jupyter-ada")["metadata"]["labels"][HUB_LABEL]
        }
        theirs = {"gpu-spawner/team": TEAM}
        cluster.create_all(
            work("own", batch, copied),
            work("pushy", batch, copied, priority=1),
            work("theirs", batch, copied, annotations=theirs),
            work("beside", jhub, annotations=theirs),
        )
        own = reaches(cluster, "own", batch, running=1)
        assert (own["team"], own["terms"]["timeLimit"]) == (batch, 3600)
        assert "Use 0 or less" in reaches(cluster, "pushy", batch, reason="invalid")["message"]
        for name, namespace in (("theirs", batch), ("beside", jhub)):
            refused = reaches(cluster, name, namespace, reason="invalid")
            assert f'may not use team "{TEAM}"' in refused["message"]

        only_a_hub, only_the_dispatcher = "only a hub may write", "only the dispatcher may write"
        eventually(lambda: only_a_hub in create(work("copy", jhub, copied), "--dry-run=server"))
        assert only_a_hub in errors("label", "aw", "beside", f"{HUB_LABEL}=any")
        assert only_a_hub in errors("label", "aw", "jupyter-ada", "teams=default")
        assert only_a_hub in errors("annotate", "aw", "jupyter-ada", "gpu-spawner/hold=60")
        patch = ("patch", "aw", "jupyter-ada", "--type=merge", "-p")
        assert only_a_hub in errors(*patch, '{"spec": {"priority": 9}}')
        assert errors(*patch, '{"metadata": {"finalizers": []}}') == ""

        meta, forged = cluster.get("Pod", "jupyter-ada")["metadata"], pod("forged")
        forged["metadata"] |= {"labels": meta["labels"], "annotations": meta["annotations"]}
        assert only_the_dispatcher in create(forged)
        recharge = ("gpu-spawner/teams=teams=default", "--overwrite")
        assert only_the_dispatcher in errors("annotate", "pod", "jupyter-ada", *recharge)
        assert errors("annotate", "pod", "jupyter-ada", "note=seen") == ""

        hub.start("bob", {"gpu": 1})
        assert (
            "using 1 of 1" in reaches(cluster, "jupyter-bob", reason="waits-for-quota")["message"]
        )
        hub.stop("ada")
        hub.wait_until_ready("bob")
