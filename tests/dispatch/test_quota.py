"""Quota, with a real dispatcher."""

import json

from tests.support.dispatcher import condition, reaches, status
from tests.support.doctor import failures
from tests.support.manifests import GPU, model, pod, quota, settings, subtree, wrapper
from tests.support.waiting import eventually


def apply(cluster, folder, namespace):
    cluster.ensure_namespace(namespace)
    for name in ("nodes", "tree", "wrappers"):
        cluster.apply(folder / f"{name}.yaml")


def test_work_short_of_both_quota_and_room_reports_quota(cluster, start_dispatcher, shared):
    start_dispatcher().says("Dispatching")
    apply(cluster, shared / "cases/002-quota-overflow", "namespace-1")

    reaches(cluster, "batch-job-3", "namespace-1", running=1)
    reaches(cluster, "batch-job-2", "namespace-1", running=1)
    found = reaches(cluster, "batch-job-1", "namespace-1", state="Pending", queuejobstate="Backoff")

    message = condition(found, "Backoff")["message"]
    assert "24 cpu, but quota node namespace-1 in tree quota_context allows 3." in message
    assert "Insufficient" not in str(found)
    table = cluster.kubectl("get", "appwrappers", "-n", "namespace-1", "batch-job-1").split()
    assert table[:5] == ["NAME", "STATE", "TEAM", "GPUS", "REASON"]
    assert {"Pending", "namespace-1", "over-quota"} <= set(table)


def test_a_soft_limit_borrows_from_a_sibling(cluster, start_dispatcher, shared):
    start_dispatcher().says("Dispatching")
    apply(cluster, shared / "cases/003-borrowing", "test1")

    found = reaches(cluster, "exceed-softlimit", "test1", queuejobstate="Running")

    assert (found["state"], found["canrun"], found["running"]) == ("Running", True, 1)
    assert [(one["type"], one.get("reason")) for one in found["conditions"]] == [
        ("Init", None),
        ("Queueing", "AwaitingHeadOfLine"),
        ("HeadOfLine", "FrontOfQueue."),
        ("Dispatched", "AppWrapperRunnable"),
        ("Running", "PodsRunning"),
    ]


def test_edits_apply_at_once_and_evict_nothing(cluster, start_dispatcher):
    def allow(gpus):
        spec = subtree("teams", {"a": gpus}, "root", hard="a")["spec"]
        cluster.patch("QuotaSubtree", "teams", {"spec": spec})

    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(8, {"a": 1}, hard="a"))
    cluster.create_all(*(wrapper(name, team="a") for name in ("z-first", "y-second", "x-third")))
    start_dispatcher()
    waiting = reaches(cluster, "x-third", reason="waits-for-quota")
    assert "quota node a in tree teams is using 1 of 1" in waiting["message"]

    allow(2)
    reaches(cluster, "y-second", running=1)
    allow(1)
    eventually(lambda: "using 2 of 1" in status(cluster, "x-third")["message"])
    assert len(cluster.list("Pod")) == 2
    assert len(status(cluster, "x-third")["conditions"]) == 4

    # Neither a new label nor a smaller spec sheds what running work is charged.
    cluster.patch("AppWrapper", "z-first", wrapper("z-first", gpus=0, team="default"))
    cluster.delete("AppWrapper", "y-second")
    eventually(lambda: "using 1 of 1" in status(cluster, "x-third")["message"])


def test_quota_is_held_until_the_pods_are_gone(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*quota(1, {"a": 1}), wrapper("holder", team="a"))
    start_dispatcher()
    reaches(cluster, "holder", running=1)
    cluster.patch("Pod", "holder", {"metadata": {"finalizers": ["example.com/slow"]}})

    cluster.delete("AppWrapper", "holder")
    cluster.create(wrapper("next", team="a"))
    reaches(cluster, "next", reason="waits-for-quota")

    cluster.patch("Pod", "holder", {"metadata": {"finalizers": None}})
    reaches(cluster, "next", running=1)


def test_a_resource_quota_is_named_as_the_obstacle(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=4)
    cluster.kubectl("create", "quota", "cap", f"--hard=requests.{GPU}=1")
    eventually(lambda: cluster.get("ResourceQuota", "cap")["status"].get("used"))
    cluster.create_all(wrapper("first"), wrapper("second"), wrapper("large", gpus=2))
    start_dispatcher()

    assert "/cap (requests." in reaches(cluster, "second", reason="waits-for-quota")["message"]
    reaches(cluster, "large", reason="over-quota")
    cluster.delete("AppWrapper", "first")
    reaches(cluster, "second", running=1)


def test_faults_are_named_and_stop_nobody_else(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=8)
    cluster.create_all(
        *quota(8, {"good": 1, "typo": "two", "secret": 4}),
        subtree("orphan", {"lost": 1}, "rot"),
        settings(
            keepRoomAfter="soon", namespaces="'*': {teams: [good, typo, lost], maxPriority: 5}"
        ),
        *(wrapper(team, team=team) for team in ("lost", "typo", "secret", "good")),
        wrapper("pushy", team="good", priority=6),
    )
    start_dispatcher()

    reaches(cluster, "good", running=1)
    for name, words in {
        "lost": 'parent "rot" does not exist. Did you mean "root"?',
        "typo": '"two" is not a quantity',
        "secret": 'may not use team "secret"',
        "pushy": "Use 5 or less",
    }.items():
        assert words in reaches(cluster, name, reason="invalid")["message"]
    eventually(lambda: "rot" in str(cluster.get("QuotaSubtree", "orphan").get("status")))
    eventually(
        lambda: 'keepRoomAfter: "soon"' in " ".join(e["message"] for e in cluster.list("Event"))
    )

    cluster.patch("QuotaSubtree", "orphan", {"spec": {"parent": "root"}})
    reaches(cluster, "lost", running=1)
    eventually(lambda: "message" not in cluster.get("QuotaSubtree", "orphan")["status"])


def test_a_stray_holds_up_only_its_teams_and_a_tree_that_breaks_frees_nobody(
    cluster, start_dispatcher
):
    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(4, {"a": 1, "b": 1}), subtree("stray", {"b": 9}, "root", tree="new"))
    cluster.create_all(wrapper("a", team="a"), wrapper("b", team="b"))
    first = start_dispatcher()
    reaches(cluster, "a", running=1)
    assert "/stray: parent" in reaches(cluster, "b", reason="invalid")["message"]
    cluster.delete("QuotaSubtree", "stray")
    reaches(cluster, "b", running=1)

    cluster.patch("QuotaSubtree", "teams", {"spec": subtree("teams", {"a": 1}, "root")["spec"]})
    [failure] = failures(cluster, "quota")
    assert 'Team "b" is not a leaf' in failure
    assert f"holds 1 GPU: {cluster.namespace}/b." in failure

    # What is left looks like a stray, so only its status shows that it must still bind.
    eventually(lambda: cluster.get("QuotaSubtree", "teams").get("status"))
    first.process.terminate()
    cluster.delete("QuotaSubtree", "root")
    cluster.create(wrapper("nameless"))
    start_dispatcher()
    reaches(cluster, "nameless", reason="invalid")


def test_a_gated_pod_gains_nothing_by_a_status_of_its_own(cluster, start_dispatcher):
    forgeries = {
        "reclaims": {"state": "Pending", "reclaiming": True},
        "runs": {"state": "Running"},
        "borrows": {"state": "Pending", "teams": "teams=rich"},
    }
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*quota(1, {"rich": 1, "default": 0}), wrapper("first"))
    for name, forged in forgeries.items():
        manifest = pod(name, 1, schedulingGates=[{"name": "gpu-spawner/quota"}])
        manifest["metadata"]["labels"] = {"gpu-spawner/gated": "true"}
        manifest["metadata"]["annotations"] = {"gpu-spawner/status": json.dumps(forged)}
        cluster.create(manifest)

    start_dispatcher()

    reaches(cluster, "first", running=1)
    assert all(cluster.get("Pod", name)["spec"]["schedulingGates"] for name in forgeries)


def test_a_hubs_label_counts_only_where_the_dispatcher_is_told_of_a_hub(cluster, start_dispatcher):
    other = f"{cluster.namespace}-hub"
    cluster.ensure_namespace(other)
    cluster.add_node("gpu", gpus=2)
    cluster.create(settings(batchTimeLimit="1h"))
    for namespace in (cluster.namespace, other):
        manifest = wrapper("work")
        manifest["metadata"] |= {"namespace": namespace, "labels": {"gpu-spawner/hub": "any"}}
        cluster.create(manifest)

    start_dispatcher(f"--hub-namespace={other}")

    assert reaches(cluster, "work", canrun=True)["terms"]["timeLimit"] == 3600
    assert "timeLimit" not in reaches(cluster, "work", other, canrun=True)["terms"]


def test_reclaim_gives_notice_and_returns_the_victim_to_the_queue(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*quota(2, {"a": 1, "b": 1}), wrapper("own", team="a"))
    cluster.create(wrapper("borrower", team="a"))
    patient = start_dispatcher("--reclaim", "--reclaim-notice=3600")
    reaches(cluster, "borrower", running=1)

    cluster.create(wrapper("owner", team="b"))
    warned = reaches(cluster, "borrower", queuejobstate="PreemptCandidate", state="Running")
    assert f"reclaimed for AppWrapper {cluster.namespace}/owner" in warned["message"]
    cluster.delete("AppWrapper", "owner")
    reaches(cluster, "borrower", queuejobstate="Running", evictat=None)

    patient.process.terminate()
    start_dispatcher("--reclaim", "--reclaim-notice=0.2")
    cluster.create(wrapper("owner", team="b"))
    reaches(cluster, "owner", running=1)
    reaches(cluster, "borrower", state="Pending", reason="waits-for-quota", numberOfRequeueings=1)
    assert status(cluster, "own")["state"] == "Running"

    cluster.delete("AppWrapper", "owner")
    reaches(cluster, "borrower", state="Running", running=1)


def test_wrappers_and_gated_pods_land_only_where_their_need_and_quota_allow(
    cluster, start_dispatcher
):
    def lands(name):
        return eventually(lambda: (cluster.get("Pod", name) or {}).get("spec", {}).get("nodeName"))

    cluster.add_node("t4", gpus=4, labels=model("Tesla-T4", 15360))
    cluster.add_node("a100", gpus=2, labels=model("A100", 40536))
    cluster.create_all(*quota(6, {"default": {GPU: 6, "gpu-model/Tesla-T4": 1}}, hard=["default"]))
    cluster.create(settings(placement="scheduler"))
    start_dispatcher()

    cluster.create(wrapper("large", annotations={"gpu-spawner/gpu-memory": "40Gi"}))
    assert lands("large") == "a100"
    cluster.create(wrapper("small", annotations={"gpu-spawner/gpu-model": "tesla-t4, H100"}))
    assert lands("small") == "t4"
    assert reaches(cluster, "small", placed=True)["gpumodel"] == "Tesla-T4"

    # The T4s are emptier, so the scheduler would choose them. Its own term must be kept.
    term = {"matchExpressions": [{"key": "nvidia.com/gpu.product", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    gates = [{"name": "gpu-spawner/quota"}]
    served = pod("served", 1, schedulingGates=gates, affinity={"nodeAffinity": required})
    served["metadata"]["labels"] = {"gpu-spawner/gated": "true"}
    cluster.create(served)
    assert lands("served") == "a100"

    # Batch work takes no share, though the scheduler would choose this node too.
    cluster.add_node("shared", cpu="64", memory="256Gi", gpus=8, labels=model("L4-SHARED"))
    cluster.create(wrapper("any"))
    reaches(cluster, "any", reason="waits-for-capacity")
    cluster.delete("AppWrapper", "small")
    assert lands("any") == "t4"
