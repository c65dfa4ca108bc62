"""The webhook as the API server calls it. Starting one is slow, so each test is a long story."""

import json
import ssl

import pytest
import requests
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.control_plane import write_loopback_certificate
from gpu_spawner.demo.process import LOOPBACK
from gpu_spawner.formats.kserve.serving_runtime import GPU_SETTING
from tests.support.dispatcher import reaches
from tests.support.manifests import (
    GPU,
    RUNTIME_CLASS,
    config_map,
    job,
    pod,
    quota,
    settings,
    wrapper,
)
from tests.support.serving import EXAMPLES, TOLERATION, llm, llm_config, load, runtime, service
from tests.support.waiting import eventually
from tests.support.webhook import installed, models_namespace, replica, why_waiting

V2 = {"protocolVersion": "v2"}
TRITON = "ClusterServingRuntime triton allows at most 2. Ask for 2 or fewer"


@pytest.fixture
def serving(cluster, tmp_path):
    """Team vision owns the reviewed namespace, and 3 of the node's 4 GPUs."""
    cluster.add_node("gpu", gpus=4)
    cluster.create_all(
        *load(EXAMPLES / "runtimes.yaml"),
        runtime("8", name="large", serves="large"),
        runtime("1", name="mesh", serves="small", multiModel=True),
        *quota(4, {"vision": 3, "default": 1}, hard=["vision"]),
        settings(namespaces=f"{models_namespace(cluster)}: {{teams: [vision]}}"),
    )
    with installed(cluster, tmp_path) as parts:
        yield parts


def onnx(gpus=None, replicas=1, **fields):
    return service(gpus, model=V2, predictor={"minReplicas": replicas}, **fields)


def resources(stored):
    return stored["spec"]["predictor"]["model"]["resources"]


def test_models_are_refused_completed_and_warned(cluster, serving):
    _, tenant, _ = serving
    unequal = {"resources": {"requests": {GPU: 1}, "limits": {GPU: 2}}}
    selected = {"nodeSelector": {"disk": "none"}}
    assert TRITON in tenant.refusal(onnx(3))
    assert TRITON in tenant.refusal(onnx(3, annotations={GPU_SETTING: "8"}))
    assert TRITON in tenant.refusal(runtime("8", 3, own=True, name="triton"))
    assert "vision in tree teams allows 3" in tenant.refusal(onnx(2, replicas=2))
    assert "matches its nodeSelector" in tenant.refusal(service(1, model=V2, predictor=selected))
    assert "needs them equal" in tenant.refusal(service(model=V2 | unequal))
    assert "nvidia.com/gpu" in tenant.refusal(onnx("many"))

    [example] = load(EXAMPLES / "inference-service.yaml")
    stored, warnings = tenant.apply(example, "--dry-run=server")
    assert resources(stored) == {"requests": {GPU: 1}, "limits": {GPU: 1}}
    assert (stored["spec"]["predictor"].keys(), warnings) == (
        example["spec"]["predictor"].keys(),
        "",
    )
    assert cluster.list("InferenceService", tenant.namespace) == []
    plain = service(model=V2, predictor={"labels": {"resources": "few"}})
    assert tenant.apply(plain, "--dry-run=server")[0]["spec"] == plain["spec"]

    # Neither the tenant's runtime nor their own copy of the dashboard's ConfigMap counts.
    stored, _ = tenant.apply(runtime("8", 1, own=True, name="mine"))
    assert "tolerations" not in stored["spec"]
    forged = config_map("servingruntimes-config", **{"override-config": json.dumps(runtime("0"))})
    forged["metadata"]["namespace"] = tenant.namespace
    cluster.create(forged)
    # Only a model that would inherit GPUs keeps its zero.
    eventually(lambda: GPU in str(resources(tenant.apply(onnx(0), "--dry-run=server")[0])))
    assert TRITON in tenant.refusal(onnx(3))
    assert not tenant.refusal(runtime("1", 1, own=True, name="a", serves="x", multiModel=True))
    cluster.delete("ServingRuntime", "mine", tenant.namespace)

    tenant.apply(onnx(2))
    mesh = pod("mesh", 2)
    labels = {"modelmesh-service": "modelmesh-serving", "name": "modelmesh-serving-mesh"}
    mesh["metadata"]["labels"] = labels
    assert "ClusterServingRuntime mesh allows at most 1" in tenant.refusal(mesh)
    eventually(lambda: TRITON in tenant.refusal(replica("large", 3)))
    disguised = replica("disguised", 3)
    disguised["metadata"]["labels"] |= labels | {"name": "modelmesh-serving-large"}
    assert TRITON in tenant.refusal(disguised)
    unequal_pod = pod("unequal", 1)
    unequal_pod["spec"]["containers"][0] |= unequal
    assert "must be equal" in tenant.refusal(unequal_pod)

    cluster.create(pod("outsider", 4))
    dry_run = "--dry-run=server"
    eventually(lambda: "may have to wait" in tenant.apply(onnx(1, name="next"), dry_run)[1])
    assert "needs spare GPUs" in tenant.apply(onnx(2, annotations={"version": "2"}))[1]

    # Once the admin lowers the GPU limit, every way back within it stays open.
    cluster.patch(
        "ClusterServingRuntime", "triton", {"metadata": {"annotations": {GPU_SETTING: "0"}}}
    )
    eventually(lambda: "allows none" in tenant.refusal(onnx(2, replicas=2)))
    live = CliRunner().invoke(
        main, ["serving", "check"], env={"KUBECONFIG": str(cluster.kubeconfig)}
    )
    assert (live.exit_code, "model" in live.stdout) == (1, True)
    assert "New pods may not start" in tenant.apply(onnx(2, replicas=0))[1]
    assert resources(tenant.apply(onnx(1))[0]) == {"requests": {GPU: 1}, "limits": {GPU: 1}}
    cpu_only = service(model=V2 | {"resources": {"limits": {"cpu": 1}}})
    predictor = tenant.apply(cpu_only)[0]["spec"]["predictor"]
    assert GPU not in str(predictor)
    assert tenant.kubectl("delete", "inferenceservice", "model").returncode == 0


def test_pods_are_placed_and_llms_are_judged(cluster, serving):
    _, tenant, _ = serving

    def stored(manifest):
        return tenant.apply(manifest, "--dry-run=server")[0]["spec"]

    assert TOLERATION in stored(replica("gpu"))["tolerations"]
    assert "NotIn" in str(stored(replica("cpu", 0))["affinity"])
    assert "affinity" not in stored(pod("no-model"))

    cluster.create(RUNTIME_CLASS)
    cluster.patch("ConfigMap", "gpu-spawner", {"data": {"runtimeClassName": "nvidia"}})
    eventually(lambda: stored(replica("gpu")).get("runtimeClassName") == "nvidia")
    assert "runtimeClassName" not in stored(replica("cpu", 0))

    # As an earlier release left it. The tenant's file has only their own toleration.
    spot = {"key": "spot", "operator": "Exists"}
    old, _ = tenant.apply(service(1, model=V2, predictor={"tolerations": [spot, TOLERATION]}))
    new, _ = tenant.apply(service(1, model=V2, predictor={"tolerations": [spot]}))
    assert new["metadata"]["generation"] == old["metadata"]["generation"]

    assert "vision in tree teams allows 3" in tenant.refusal(llm(2, replicas=2))
    assert stored(llm(2)) == llm(2)["spec"]
    tenant.apply(llm(2))
    cluster.create(llm_config("kserve-config-llm-template", "1", namespace=cluster.namespace))
    eventually(lambda: "allows at most 1" in tenant.refusal(llm(3)))
    by_dra = {"name": "dra", "annotations": {"serving.kserve.io/exp-dra-device-class": "absent"}}
    assert 'no DeviceClass "absent"' in tenant.refusal(llm() | {"metadata": by_dra})
    member = pod("member", 2)
    member["metadata"]["labels"] = {
        "app.kubernetes.io/part-of": "llminferenceservice",
        "app.kubernetes.io/name": "chat",
    }
    assert "allows at most 1" in tenant.refusal(member)
    live = CliRunner().invoke(
        main, ["serving", "check"], env={"KUBECONFIG": str(cluster.kubeconfig)}
    )
    assert f"LLMInferenceService {tenant.namespace}/chat" in live.stdout


def test_only_the_dispatcher_lifts_the_gate(cluster, serving, start_dispatcher):
    webhook, tenant, dispatcher = serving
    space = tenant.namespace
    start_dispatcher(kubeconfig=dispatcher)

    def get(name):
        return cluster.get("Pod", name, space)

    # The wrapper holds its Job's quota, so those pods pass and are not charged again.
    tenant.apply(wrapper("batch", job("batch", gpus=1, parallelism=2)))
    reaches(cluster, "batch", space, running=2)
    tenant.apply(replica("first"))
    eventually(lambda: get("first")["status"]["phase"] == "Running")

    forger = replica("forger")
    forger["metadata"]["labels"] |= {"teams": "default"}
    forger["metadata"]["annotations"] = {
        "gpu-spawner/status": '{"state": "Running", "canrun": true}',
        "gpu-spawner/teams": "teams=default",
    }
    stowaway = pod("stowaway", 1)
    stowaway["metadata"]["labels"] = {"appwrapper.mcad.ibm.com": "batch"}
    tenant.apply(forger)
    tenant.apply(stowaway)
    eventually(lambda: "vision in tree teams is using 3 of 3" in why_waiting(get("forger")))
    eventually(lambda: "no GPUs left" in why_waiting(get("stowaway")))

    assert get("forger")["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "true"

    lift = {"spec": {"schedulingGates": None}}
    unlabel = {"metadata": {"labels": {"gpu-spawner/gated": None}}}
    move = {"metadata": {"annotations": {"gpu-spawner/teams": "teams=default"}}}
    harmless = {"metadata": {"labels": {"colour": "blue"}}}
    assert "only the dispatcher may lift" in tenant.patch("pod", "forger", lift).stderr
    for edit in ([unlabel], [move], [unlabel, "--subresource=status"]):
        assert "only the dispatcher may change" in tenant.patch("pod", "first", *edit).stderr
    assert tenant.patch("pod", "forger", harmless).returncode == 0
    tenant.apply(onnx(1))

    webhook.process.kill()
    for manifest in (pod("gpu", 1), onnx(1, name="new"), llm(1), runtime("1", 1, own=True)):
        assert "failed calling webhook" in tenant.refusal(manifest)
    assert "failed calling webhook" in tenant.patch("pod", "forger", lift).stderr
    for manifest in (pod("cpu"), onnx(name="cpu"), onnx(1, replicas=0)):
        assert not tenant.refusal(manifest)
    assert "schedulingGates" not in cluster.create(pod("elsewhere", 1))["spec"]
    assert tenant.patch("pod", "first", harmless).returncode == 0
    assert (
        tenant.kubectl("delete", "--wait=false", "pod/first", "inferenceservice/model").returncode
        == 0
    )
    eventually(lambda: get("forger")["status"]["phase"] == "Running")
    assert why_waiting(get("stowaway"))


def test_it_rejects_malformed_reviews_and_reloads_its_certificate(serving):
    webhook, _, _ = serving
    create = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE"}
    bodies = [
        "",
        "[]",
        "{}",
        "[" * 100_000,
        json.dumps({"request": create}),
        json.dumps({"request": create | {"object": {"spec": 1}}}),
        json.dumps({"request": create | {"object": {"metadata": {"labels": 1}}}}),
    ]
    with requests.Session() as session:
        session.trust_env, session.verify = False, str(webhook.cert)
        for path in ("mutate", "validate"):
            answers = [session.post(f"{webhook.url}/{path}", body, timeout=30) for body in bodies]
            assert [answer.status_code for answer in answers] == [400] * len(bodies)
            assert all("not an AdmissionReview" in answer.text for answer in answers)
        too_large = session.post(f"{webhook.url}/validate", b" " * (8 * 2**20 + 1), timeout=30)
        assert (too_large.status_code, too_large.text) == (413, "A review may be at most 8 MiB.")

    def served():
        return ssl.get_server_certificate((LOOPBACK, webhook.port))

    old = webhook.cert.read_text()
    webhook.key.write_text("half written")
    eventually(lambda: "Keeping the old certificate" in webhook.process.log.read_text())
    assert served() == old
    write_loopback_certificate(webhook.cert.parent)
    eventually(lambda: served() == webhook.cert.read_text() != old)
