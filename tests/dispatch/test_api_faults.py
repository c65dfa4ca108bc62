"""An API server that throttles, forgets, conflicts, goes silent or stops accepting a token."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise

import pytest
from aiohttp import web
from kubernetes.client import ApiException
from kubernetes_asyncio.config import incluster_config

from gpu_spawner.demo.process import LOOPBACK
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.kube.client import ApiError, Client
from tests.support.dispatcher import reaches
from tests.support.manifests import ALLOW_ANYTHING, config_map, quota, wrapper
from tests.support.relay import BREAK, HANG, is_write
from tests.support.waiting import soon


@pytest.fixture
def run_a_line(cluster, start_dispatcher, relay, audit):
    """Four workloads take turns at a quota of two, on a node with room for all."""

    def run():
        cluster.add_node("gpu", gpus=4)
        cluster.create_all(*quota(2, {"default": 2}), *map(wrapper, "dcba"))
        start_dispatcher(kubeconfig=relay.kubeconfig)
        for name in "dcba":
            reaches(cluster, name, timeout=90, running=1)
            cluster.delete("AppWrapper", name)
        audit.passes(most_gpus=2, pods="abcd")

    return run


def test_a_429_is_tried_again_no_sooner_than_it_says(relay, run_a_line):
    attempts = defaultdict(list)

    def throttle(request):
        if not is_write(request):
            return None
        times = attempts[request.method, request.path]
        times.append(time.monotonic())
        if len(times) == 1:
            return web.json_response({"message": "later"}, status=429, headers={"Retry-After": "1"})
        return None

    relay.before = throttle
    run_a_line()

    puts = {
        path.removesuffix("/status").rpartition("/")[2]: times
        for (method, path), times in attempts.items()
        if method == "PUT"
    }
    assert puts.keys() == {*"abcd", "last", "gpu-spawner-line"}
    assert all(next(after - at for at, after in pairwise(times)) >= 1 for times in puts.values())


def test_watches_that_have_expired_are_listed_again(relay, run_a_line):
    watches, lists = Counter(), Counter()

    def expire(request):
        plural = request.path.rpartition("/")[2]
        if request.method != "GET" or plural not in ("appwrappers", "pods", "quotasubtrees"):
            return None
        (watches if "watch" in request.query else lists)[plural] += 1
        if "watch" not in request.query:
            return None
        # Each watch lasts a second, and every other one asks for history that is long gone.
        past = {"resourceVersion": "1"} if watches[plural] % 2 else {}
        return str(request.rel_url.update_query(timeoutSeconds=1, **past))

    relay.before = expire
    run_a_line()
    assert min(lists["appwrappers"], lists["quotasubtrees"]) > 1


def test_a_write_that_conflicts_is_decided_again(cluster, relay, run_a_line):
    writes = Counter()

    def edit_first(request):
        if request.method == "PUT" and request.path.endswith("/status"):
            name = request.path.split("/")[-2]
            writes[name] += 1
            if writes[name] % 2 and cluster.get("AppWrapper", name):
                labels = {"edit": str(writes[name])}
                with suppress(ApiException):
                    cluster.patch("AppWrapper", name, {"metadata": {"labels": labels}})

    relay.before = edit_first
    run_a_line()
    assert min(writes[name] for name in "abcd") >= 4


def test_writes_whose_answers_are_lost(relay, run_a_line):
    writes = Counter()

    def lose_every_other(request):
        if is_write(request):
            writes[request.method] += 1
            return BREAK if writes[request.method] % 2 else None
        return None

    relay.after = lose_every_other
    run_a_line()
    assert writes["POST"] >= 8


@pytest.mark.soak
@pytest.mark.parametrize(
    ("plural", "loss"), [("appwrappers", HANG), ("secrets", BREAK), ("pods", HANG)]
)
def test_a_create_that_times_out_but_succeeded(cluster, start_hub, relay, audit, plural, loss):
    lost = []

    def lose_the_first(request):
        real = request.method == "POST" and "dryRun" not in request.query
        if real and request.path.endswith(plural) and not lost:
            lost.append(request.path)
            return loss
        return None

    relay.after = lose_the_first
    cluster.add_node("gpu", gpus=2)
    hub = start_hub(kubeconfig=relay.kubeconfig)

    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    reaches(cluster, "jupyter-ada", timeout=90, isdispatched=True)
    assert lost
    assert len(cluster.list("AppWrapper")) == len(cluster.list("Secret")) == 1
    hub.stop("ada")
    audit.passes(most_gpus=1, pods=["jupyter-ada"])


class Tokens:
    """A service account's tokens, each of which is void once its own Secret is deleted."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._account = cluster.kubeconfig_for(cluster_rules=[ALLOW_ANYTHING]).name
        self._issued = 0

    def issue(self):
        self._issued += 1
        name = f"token-{self._issued}"
        self._cluster.create(config_map(name) | {"kind": "Secret"})
        binding = "--bound-object-kind=Secret", f"--bound-object-name={name}"
        return self._cluster.kubectl("create", "token", self._account, *binding).strip()

    def revoke(self, number):
        self._cluster.delete("Secret", f"token-{number}")


async def is_refused(kubeconfig):
    async with await Client.connect(kubeconfig) as client:
        try:
            await client.select(NODES.resource)
        except ApiError as error:
            return error.status == 401
    return False


async def test_a_token_that_is_rotated(cluster, start_dispatcher, audit, tmp_path, monkeypatch):
    """The dispatcher has its token from a kubeconfig. A client here has it as a pod would."""
    plane, tokens = cluster.plane, Tokens(cluster)

    def hand_out(token, name="current"):
        (tmp_path / "token").write_text(token)
        return plane.write_kubeconfig(tmp_path / name, token=token, namespace=cluster.namespace)

    first = tokens.issue()
    old, current = hand_out(first, "old"), hand_out(first)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", LOOPBACK)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", plane.url.rpartition(":")[2])
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    authority = plane.directory / "apiserver.crt"
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(authority))
    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*quota(1, {"default": 1}), wrapper("before"), wrapper("after"))
    dispatcher = start_dispatcher(kubeconfig=current)
    reaches(cluster, "before", running=1)

    async with await Client.connect() as in_a_pod:
        assert await in_a_pod.select(NODES.resource)
        hand_out(tokens.issue())
        tokens.revoke(1)
        await soon(lambda: is_refused(old))
        assert await in_a_pod.select(NODES.resource)

    cluster.delete("AppWrapper", "before")
    reaches(cluster, "after", running=1)
    assert "Standing by" not in dispatcher.log()
    audit.passes(most_gpus=1, pods=["before", "after"])
