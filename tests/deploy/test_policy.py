"""The chart's ValidatingAdmissionPolicies, in a real API server."""

import json
import subprocess

from gpu_spawner.demo.process import free_ports
from tests.deploy.helm import Release, label
from tests.support.claims import claiming
from tests.support.dispatcher import reaches
from tests.support.manifests import ALLOW_ANYTHING, GPU, deployment, job, pod, pod_spec, wrapper
from tests.support.waiting import eventually
from tests.support.webhook import rule

REFUSED = "Submit this in an AppWrapper"


def asking(resource, amount=1):
    manifest = pod("direct")
    manifest["spec"]["containers"][0]["resources"]["limits"][resource] = amount
    return manifest


def test_gpus_go_only_to_work_that_the_dispatcher_admitted(cluster, tmp_path, subtests):
    cluster.add_node("gpu", gpus=2)
    release = Release(cluster, tmp_path)
    release.install(
        {
            "dispatcher": {"namespaces": [cluster.namespace]},
            "settings": {"gpuResources": ["example.com/accelerator"]},
            # The local control plane's controllers all run as this user.
            "policy": {"controllers": ["admin"]},
        }
    )
    tenant = [
        cluster.plane.kubectl,
        f"--kubeconfig={cluster.kubeconfig_for([ALLOW_ANYTHING])}",
        f"--cache-dir={tmp_path / 'kubectl-cache'}",
    ]

    def errors(*args, input=None):
        return subprocess.run([*tenant, *args], input=input, capture_output=True, text=True).stderr

    def refusal(manifest):
        args = ["create", "--dry-run=server", "--validate=false", "--filename=-"]
        return errors(*args, input=json.dumps(manifest))

    with release.run("dispatcher", *free_ports(1)):
        eventually(lambda: refusal(pod("direct", 1)) == "")
        label(cluster, cluster.namespace, {"gpu-spawner/queue": "required"})
        eventually(lambda: REFUSED in refusal(pod("direct", 1)))

        nightly = {"schedule": "@daily", "jobTemplate": {"spec": job("direct", 1)["spec"]}}
        first = pod_spec(1)["containers"][0] | {"name": "first"}
        refused = {
            "a Job": job("direct", 1),
            "a Deployment": deployment("direct", 1),
            "a CronJob": job("direct") | {"kind": "CronJob", "spec": nightly},
            "an init container": pod("direct", initContainers=[first]),
            "a claim": pod("direct") | {"spec": claiming(pod_spec(), "any")},
            "a class of devices": asking("deviceclass.resource.kubernetes.io/gpu.nvidia.com"),
            "a slice": asking("nvidia.com/mig-1g.5gb"),
            "the site's own resource": asking("example.com/accelerator"),
        }
        for name, manifest in refused.items():
            with subtests.test(name):
                assert REFUSED in refusal(manifest)
        for manifest in (job("direct"), asking(GPU, 0), asking("example.com/nic")):
            assert refusal(manifest) == ""

        cluster.create(wrapper("queued", job("train", 1), deployment("serve", 1)))
        reaches(cluster, "queued", running=2)
        assert errors("label", "job", "train", "note=mine") == ""
        assert REFUSED in errors("patch", "job", "train", "-p", '{"spec": {"parallelism": 2}}')


def test_a_hub_that_runs_the_dispatcher_may_not_make_gpu_pods_of_its_own(cluster, tmp_path):
    hub = {"namespace": cluster.namespace, "user": "hub"}
    Release(cluster, tmp_path).install({"hubs": [hub], "dispatcher": {"enabled": False}})
    label(cluster, cluster.namespace, {"gpu-spawner/queue": "required"})
    command = [cluster.plane.kubectl, f"--kubeconfig={cluster.kubeconfig}", "--as=hub"]
    command += [f"--cache-dir={tmp_path}", "--as-group=system:masters", "create", "--filename=-"]

    def refusal(**meta):
        manifest = json.dumps(pod("any", 1) | {"metadata": {"generateName": "server-", **meta}})
        return subprocess.run(command, input=manifest, capture_output=True, text=True).stderr

    eventually(lambda: REFUSED in refusal())
    owner = {"apiVersion": "mcad.ibm.com/v1beta1", "kind": "AppWrapper", "name": "a", "uid": "1"}
    assert refusal(ownerReferences=[owner]) == ""


def test_a_wrapper_holds_only_what_its_author_could_create(cluster, tmp_path):
    def user(*rules):
        kubeconfig = cluster.kubeconfig_for(cluster_rules=[rule("*", "appwrappers"), *rules])
        command = [
            cluster.plane.kubectl,
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={tmp_path / 'kubectl-cache'}",
        ]

        def errors(*args, holding=()):
            manifest = json.dumps(wrapper("work", *holding))
            return subprocess.run(
                [*command, *args], input=manifest, capture_output=True, text=True
            ).stderr

        return errors

    kinds = "- kubeflow.org/v1/PyTorchJob\n- networking.k8s.io/v1/NetworkPolicy"
    Release(cluster, tmp_path).install(
        {"dispatcher": {"namespaces": ["test-*"]}, "settings": {"allowedKinds": kinds}}
    )
    nobody, hub = user(), user(rule("create", "pods"))
    trainer = user(rule("create", "pods", "jobs", "deployments", "pytorchjobs", "networkpolicies"))
    apply = ("apply", "--validate=false", "--filename=-")
    attempt = (*apply, "--dry-run=server")
    torch = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob"}
    network = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
    many = [*(pod(f"p{index}") for index in range(96)), job("j"), deployment("d"), torch, network]

    eventually(lambda: "you may not create pods" in nobody(*attempt))
    assert nobody(*attempt, "--namespace=default") == ""
    assert "may not create pytorchjobs" in hub(*attempt, holding=[pod("a"), torch])
    assert "may hold only" in trainer(*attempt, holding=[{"apiVersion": "v1", "kind": "Secret"}])
    assert trainer(*attempt, holding=many) == ""

    assert hub(*apply) == ""
    assert "may not create jobs" in hub(*apply, holding=[job("train")])
    assert "may not create pods" in nobody(*apply, holding=[pod("mine")])
    assert nobody("annotate", "appwrapper", "work", "gpu-spawner/attended=away") == ""
    finalizer = json.dumps({"metadata": {"finalizers": ["example.com/hold"]}})
    assert nobody("patch", "appwrapper", "work", "--type=merge", "-p", finalizer) == ""
    assert nobody("delete", "appwrapper", "work", "--wait=false") == ""
    finalizer = json.dumps({"metadata": {"finalizers": None}})
    assert nobody("patch", "appwrapper", "work", "--type=merge", "-p", finalizer) == ""
    assert not cluster.get("AppWrapper", "work")


def test_under_fair_share_an_author_names_nobody_but_themselves(cluster, tmp_path):
    def errors(author, *args, manifest=None):
        command = [cluster.plane.kubectl, f"--kubeconfig={cluster.kubeconfig}"]
        command += [f"--cache-dir={tmp_path / 'kubectl-cache'}", f"--as={author}"]
        command += ["--as-group=system:masters", *args]
        return subprocess.run(
            command, input=json.dumps(manifest), capture_output=True, text=True
        ).stderr

    def submit(author, name, annotations, *flags):
        manifest = wrapper(name, annotations=annotations)
        return errors(author, "create", "--validate=false", "-f-", *flags, manifest=manifest)

    def edit(author, name, patch, *flags):
        return errors(author, "patch", "aw", name, "--type=merge", "-p", json.dumps(patch), *flags)

    release = Release(cluster, tmp_path)
    release.install(
        {
            "dispatcher": {"namespaces": ["test-*"]},
            "hubs": [{"namespace": cluster.namespace, "user": "hub"}],
            "settings": {"fairShareHalfLife": "7d"},
        }
    )
    user, hub_user, fix = "gpu-spawner/user", "hub.jupyter.org/username", "gpu-spawner/user to ann"
    stored = cluster.get("ConfigMap", "gpu-spawner", release.namespace)["data"]
    assert "test-*" in json.loads(stored["trustedUserNamespaces"])

    eventually(lambda: fix in submit("ann", "x", {user: "bob"}, "--dry-run=server"))
    assert fix in submit("ann", "x", {hub_user: "bob"})
    assert submit("ann", "own", {user: "ann"}) == submit("ann", "unnamed", {}) == ""
    assert submit("hub", "bobs", {user: "bob", hub_user: "bob"}) == ""

    for name, value in (("own", "new"), ("own", None), ("unnamed", "ann")):
        assert "cannot be changed" in edit(
            "ann", name, {"metadata": {"annotations": {user: value}}}
        )
    assert "cannot be changed" in edit(
        "ann", "own", {"status": {"user": "x"}}, "--subresource=status"
    )
    assert fix in edit("ann", "bobs", {"spec": {"priority": 1}})
    assert edit("ann", "own", {"spec": {"priority": 1}}) == ""
    assert edit("admin", "bobs", {"metadata": {"labels": {"note": "seen"}}}) == ""
