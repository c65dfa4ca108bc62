"""Where GPU pods land, with a real hub, dispatcher and scheduler."""

from gpu_spawner.formats.k8s.pod import GATE, GATED_LABEL
from tests.support.manifests import model, pod, settings, wrapper
from tests.support.waiting import eventually

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def gated(name, **fields):
    manifest = pod(name, 1, schedulingGates=[{"name": GATE}], **fields)
    manifest["metadata"]["labels"] = {GATED_LABEL: "true"}
    return manifest


def test_small_requests_leave_large_nodes_and_scarce_models_free(
    cluster, start_either_hub, subtests
):
    def bound(name):
        def spec():
            found = (cluster.get("Pod", name) or {}).get("spec", {})
            return found if "nodeName" in found else None

        return eventually(spec)

    def serve(gpus, *users):
        for user in users:
            hub.start(user, {"gpu": gpus})
        return {bound(f"jupyter-{user}")["nodeName"] for user in users}

    def run(manifest):
        return bound(cluster.create(manifest)["metadata"]["name"])

    for name in ("a", "b"):
        cluster.add_node(name, gpus=4, labels=model("L4", 23034))
    hub = start_either_hub("c.KubeSpawner.cpu_guarantee = 1.5")

    with subtests.test("four small servers share a node, and a large one starts on the other"):
        small = serve(1, "ada", "bo", "cy", "di")
        assert len(small) == 1
        assert serve(4, "eve") == {"a", "b"} - small

    # Left alone, the scheduler would choose the A100s: they are idle, and have the image.
    cluster.add_node("t4", gpus=8, labels=model("T4", 15360))
    cluster.add_node("a100", cpu="64", memory="256Gi", gpus=8, labels=model("A100", 40536))
    cluster.create(pod("busy", cpu="5", memory="28Gi", nodeName="t4"))
    images = [{"names": ["busybox:latest"], "sizeBytes": 10 * 2**30}]
    cluster.patch("Node", "a100", {"status": {"images": images}}, subresource="status")

    with subtests.test("a request for any GPU takes the T4, whatever the scheduler's own scores"):
        assert serve(1, "fay") == {"t4"}
        assert run(wrapper("job"))["nodeName"] == "t4"
        assert run(gated("served"))["nodeName"] == "t4"

    with subtests.test("a gated pod keeps its own preferences"):
        term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["east"]}]}
        own = {"weight": 1, "preference": term}
        spec = run(gated("choosy", affinity={"nodeAffinity": {PREFERRED: [own]}}))
        assert (spec["nodeName"], spec["affinity"]["nodeAffinity"][PREFERRED][0]) == ("t4", own)

    with subtests.test("`placement: scheduler` adds nothing"):
        # The Event about the bad key shows that the dispatcher has read the good one.
        cluster.create(settings(placement="scheduler", keepRoomAfter="soon"))
        eventually(lambda: any("keepRoomAfter" in e["message"] for e in cluster.list("Event")))
        for manifest in (wrapper("left"), gated("left-too")):
            spec = run(manifest)
            assert (spec["nodeName"], spec.get("affinity")) == ("a100", None)
