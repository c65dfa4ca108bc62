"""Kueue with no AppWrapper controller, where it says less: of like pods, and of evicted ones."""

import asyncio
from functools import partial

import pytest

from gpu_spawner.formats.kueue.configuration import KUEUE_CONFIGS
from gpu_spawner.queue import Outcome, Request, State, connect
from tests.support import kueue
from tests.support.manifests import GPU, pod
from tests.support.upstream_crds import KUEUE, OURS
from tests.support.waiting import soon, until


@pytest.fixture
def installed():
    return OURS, KUEUE


@pytest.fixture
def site(cluster):
    """The LocalQueue `vision` has one GPU, and its ClusterQueue covers nothing else."""
    cluster.add_node("gpu", gpus=4)
    cluster.ensure_namespace(kueue.NAMESPACE)
    cluster.create_all(*kueue.queues(cluster, "vision", 1))
    return cluster


def request(cluster, name, team="vision", **limits):
    manifest = pod(name, 1)
    manifest["spec"]["containers"][0]["resources"] = {"limits": {GPU: 1, **limits}}
    return Request(name=name, namespace=cluster.namespace, objects=[manifest], team=team)


async def submit(queue, asked):
    await queue.submit(asked)
    return queue.follow(asked.name, asked.namespace)


def reasons(cluster):
    """Those that Kueue has given for holding a Workload back."""
    return [
        condition["message"]
        for workload in cluster.list("Workload")
        for condition in workload.get("status", {}).get("conditions", ())
        if (condition["type"], condition["status"]) == ("QuotaReserved", "False")
    ]


async def test_each_of_several_like_requests_has_a_place_and_a_reason(site, states):
    async with connect(site.kubeconfig) as queue:
        with kueue.KueuePlayer(site, states, "Pod", 1):
            await until(await submit(queue, request(site, "a")), State.RUNNING)
            for place, name in enumerate("bcd", 1):
                updates = await submit(queue, request(site, name))
                told = await until(updates, State.WAITING, reason="waits-for-quota", position=place)
                assert told.notice == "Waiting for quota: team vision is using 1 of its 1 GPU."
            assert len(reasons(site)) == 1

            site.create(kueue.local_queue("speech", site.namespace))
            shared = (
                f"Waiting for quota: the shared quota {site.namespace} is using 1 of its 1 GPU."
            )
            told = await until(updates, State.WAITING, notice=shared, position=3)
            assert f"ClusterQueue {site.namespace} (flavor {site.namespace})" in told.message

        # The block's end has stopped Kueue.
        told = await until(updates, State.WAITING, reason="no-dispatcher")
        assert told.notice.startswith("The queue is not running")
        assert told.message.startswith("Kueue is not running")


async def test_the_cause_of_an_eviction_outlasts_the_pod_and_its_workload(site, states, relay):
    async with connect(relay.kubeconfig) as queue:
        with kueue.KueuePlayer(site, states, "Pod", 1) as player:
            for evict, cause in ((player.preempt, "reclaimed"), (player.time_out, "time-limit")):
                updates = await submit(queue, request(site, "a"))
                await until(updates, State.RUNNING)
                relay.lagging.add("workloads")
                evict("a")
                await soon(lambda: not queue.find("a", site.namespace))
                await until(updates, State.FAILED, reason=cause)

            updates = await submit(queue, request(site, "a"))
            await until(updates, State.RUNNING)
            site.delete("Pod", "a")
            await soon(lambda: not queue.find("a", site.namespace))
            await until(updates, State.CANCELLED)


@pytest.mark.parametrize("may_patch", [True, False])
async def test_others_pass_a_waiter_that_is_away_if_we_may_deactivate_it(site, states, may_patch):
    verbs = ["get", "list", "watch", "create", *["patch"] * may_patch]
    rules = [{"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}]
    async with connect(site.kubeconfig_for(cluster_rules=rules)) as queue:
        with kueue.KueuePlayer(site, states, "Pod", 1):
            await until(await submit(queue, request(site, "a")), State.RUNNING)
            await until(await submit(queue, request(site, "b")), State.WAITING, position=1)
            later = await submit(queue, request(site, "c"))
            await until(later, State.WAITING, position=2)

            submission = queue.find("b", site.namespace)
            await submission.backend.set_away(submission)
            site.delete("Pod", "a")
            if not may_patch:
                await until(queue.follow("b", site.namespace), State.RUNNING)
                return
            await until(later, State.RUNNING)
            await until(queue.follow("b", site.namespace), State.WAITING, reason="submitter-away")

            site.delete("Pod", "c")
            await until(queue.follow("b", site.namespace, partial(asyncio.sleep, 0)), State.RUNNING)


async def test_an_uncovered_request_is_refused_even_if_kueue_gives_it_no_reason(site, states):
    async with connect(site.kubeconfig) as queue:
        with kueue.KueuePlayer(site, states, "Pod", 1):
            for name in "ab":
                updates = await submit(queue, request(site, name, memory="1Gi"))
                told = await until(updates, State.WAITING, reason="invalid")
                assert f"ClusterQueue {site.namespace} does not cover memory" in told.notice
            assert reasons(site) == ["resource memory unavailable in ClusterQueue"]


async def test_a_kueue_that_ignores_memory_may_be_asked_for_it_unseen(site, states):
    async with connect(site.kubeconfig) as queue:
        with kueue.KueuePlayer(site, states, "Pod", 1, ignores=["memory"]):
            first = request(site, "a", memory="1Gi")
            assert (await queue.preview(first)).outcome is Outcome.STARTS_NOW
            await until(await submit(queue, first), State.RUNNING)
            for place, name in enumerate("bc", 1):
                updates = await submit(queue, request(site, name, memory="1Gi"))
                await until(updates, State.WAITING, reason="waits-for-quota", position=place)


@pytest.mark.parametrize(
    ("resources", "must_cover"),
    [
        ({}, True),
        ({"excludeResourcePrefixes": ["mem"]}, False),
        ({"quotaCheckStrategy": "IgnoreUndeclared"}, False),
        ({"transformations": [{"input": "memory", "strategy": "Replace"}]}, False),
        ({"transformations": [{"input": "memory"}]}, True),
    ],
)
def test_kueues_configuration_says_whether_memory_must_be_covered(resources, must_cover):
    config = KUEUE_CONFIGS.from_json(kueue.configuration(**resources))
    assert config.must_cover("memory") is must_cover


async def test_only_kueues_own_sound_configuration_makes_the_preview_refuse(site):
    site.create(kueue.configuration(site.namespace))
    site.create(kueue.configuration(excludeResourcePrefixes=7))
    async with connect(site.kubeconfig) as queue:

        async def previews(outcome):
            return (await queue.preview(request(site, "a", memory="1Gi"))).outcome is outcome

        assert await previews(Outcome.STARTS_NOW)
        site.patch("ConfigMap", KUEUE_CONFIGS.name, kueue.configuration(), kueue.NAMESPACE)
        await soon(lambda: previews(Outcome.INVALID))


async def test_work_with_no_team_is_not_sent_to_create_a_local_queue_named_default(site):
    async with connect(site.kubeconfig) as queue:
        advice = (await queue.preview(request(site, "a", team=""))).obstacle.text

    assert "Create" not in advice
    assert "in the setting `namespaces`" in advice


async def test_a_team_whose_name_no_local_queue_can_have_is_told_of_the_annotation(site):
    async with connect(site.kubeconfig) as queue:
        advice = (await queue.preview(request(site, "a", team="ML Lab"))).obstacle.text

    assert "the annotation gpu-spawner/team" in advice
