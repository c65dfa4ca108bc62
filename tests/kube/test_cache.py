"""The list-and-watch cache, against the real API server."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import aiohttp
import pytest

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.kind import FormatError, Kind, Object, Resource
from gpu_spawner.kube.cache import Cache, State
from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import Cluster
from tests.support.records import verdict, workload
from tests.support.waiting import soon


def read_colour(found):
    colour = found.metadata.annotation("colour")
    if colour == "unreadable":
        raise FormatError("colour: there is no such colour.")
    return colour or None


COLOURS = Kind(CONFIG_MAPS, Object, read_colour)


def coloured(name, colour):
    metadata = {"name": name, "annotations": {"colour": colour}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def paint(cluster, name, colour):
    return cluster.patch("ConfigMap", name, coloured(name, colour))


def colours(cache):
    return {key.partition("/")[2]: colour for key, colour in cache.records.items()}


@asynccontextmanager
async def viewing(kubeconfig):
    async with await Client.connect(kubeconfig) as client, Cluster(client) as view:
        await view.answered()
        yield view


@pytest.fixture
def changes():
    return []


@pytest.fixture
async def start(cluster, changes):
    """Starts a cache in the test's namespace, and returns it once it has its first answer."""

    def note(old, new):
        if old or new:
            changes.append((old, new))

    async def start(kind=COLOURS):
        cache = Cache(client, kind, note, namespace=cluster.namespace)
        stack.callback(asyncio.create_task(cache.run()).cancel)
        await soon(cache.answered.is_set)
        return cache

    async with await Client.connect(cluster.kubeconfig) as client, AsyncExitStack() as stack:
        yield start


async def test_the_first_read_takes_every_page(cluster, start):
    expected = {f"map-{index}": "red" for index in range(205)}
    for name, colour in expected.items():
        cluster.create(coloured(name, colour))
    cache = await start()
    assert cache.state is State.CURRENT
    assert colours(cache) == expected


async def test_only_changes_to_a_record_are_reported(cluster, start, changes):
    cache = await start()
    cluster.create(coloured("door", "red"))
    cluster.patch("ConfigMap", "door", {"data": {"unread": "field"}})
    paint(cluster, "door", "blue")
    cluster.delete("ConfigMap", "door")
    await soon(lambda: ("blue", None) in changes)
    assert changes == [(None, "red"), ("red", "blue"), ("blue", None)]
    assert cache.records == {}


async def test_an_object_of_a_megabyte_is_watched(cluster, start, changes):
    await start()
    cluster.create(coloured("door", "red") | {"data": {"page": "<" * 1_000_000}})
    assert await soon(lambda: changes) == [(None, "red")]


async def test_an_unreadable_object_is_logged_and_stops_nothing_else(cluster, start, caplog):
    cluster.create(coloured("bad", "unreadable"))
    cluster.create(coloured("door", "red"))
    assert colours(await start()) == {"door": "red"}
    assert f"ConfigMap {cluster.namespace}/bad cannot be read: colour:" in caplog.text


async def test_a_bug_in_a_reader_makes_the_cache_stale_rather_than_frozen(cluster, start):
    def knows_only_red(found):
        return {"red": "red", None: None}[read_colour(found)]

    cache = await start(replace(COLOURS, read=knows_only_red))
    cluster.create(coloured("door", "blue"))
    await soon(lambda: cache.state is State.STALE)
    paint(cluster, "door", "red")
    await soon(lambda: cache.state is State.CURRENT)
    assert colours(cache) == {"door": "red"}


async def test_an_assumed_object_is_not_undone_by_older_events(cluster, start, changes):
    cache = await start()
    # Nothing here yields to the event loop, so the watch is behind throughout.
    older = cluster.create(coloured("door", "red"))
    cache.assume(paint(cluster, "door", "blue"))
    cache.assume(older)
    assert colours(cache) == {"door": "blue"}
    cluster.delete("ConfigMap", "door")
    await soon(lambda: not cache.records)
    assert changes == [(None, "blue"), ("blue", None)]


async def test_assuming_does_not_bring_back_a_deleted_object(cluster, start, changes):
    cache = await start()
    created = cluster.create(coloured("door", "red"))
    cluster.delete("ConfigMap", "door")
    await soon(lambda: ("red", None) in changes)
    cache.assume(created)
    assert cache.records == {}


async def test_a_quiet_watch_is_no_outage_but_a_dead_one_is(cluster, relay, monkeypatch):
    monkeypatch.setattr("gpu_spawner.kube.client._WATCH_SECONDS", (1, 1))
    monkeypatch.setattr("gpu_spawner.kube.client._STREAM", aiohttp.ClientTimeout(sock_read=2.5))
    watches, states = [], set()

    def without_bookmarks(request):
        watches.append("watch" in request.query)
        return str(request.rel_url.update_query(allowWatchBookmarks="false"))

    relay.before = without_bookmarks
    async with await Client.connect(relay.kubeconfig) as client, AsyncExitStack() as stack:
        cache = Cache(client, COLOURS, lambda *_: states.add(cache.state), cluster.namespace)
        stack.callback(asyncio.create_task(cache.run()).cancel)
        await soon(lambda: sum(watches) > 3)
        assert states == {State.SYNCING, State.CURRENT}

        relay.lagging.add("configmaps")
        cluster.create(coloured("door", "red"))
        await soon(lambda: State.STALE in states)
        relay.lagging.clear()
        await soon(lambda: cache.state is State.CURRENT)
        assert colours(cache) == {"door": "red"}


async def test_a_kind_that_is_not_served_is_empty_and_no_trouble(start):
    cache = await start(replace(COLOURS, resource=Resource("none.example/v1", "Door", "doors")))
    assert (cache.state, cache.records, cache.trouble) == (State.ABSENT, {}, "")


@pytest.mark.parametrize("hidden", ["nodes", "pods"])
async def test_a_cluster_that_we_may_not_read_is_unknown_and_blocks_no_start(cluster, hidden):
    readable = {"nodes", "pods", "configmaps", "appwrappers", "quotasubtrees", "budgets"} - {hidden}
    rule = {"apiGroups": ["*"], "resources": [*readable], "verbs": ["list", "watch"]}
    async with viewing(cluster.kubeconfig_for(cluster_rules=[rule])) as view:
        answer = verdict(workload(gpus=1), view.snapshot())
    assert answer.outcome is Outcome.UNKNOWN
    assert answer.admits
    assert f"permission to read {hidden} is missing" in answer.obstacle.detail


async def test_an_outage_is_unknown_and_what_changed_meanwhile_is_caught_up(cluster):
    cluster.add_node("small", gpus=1)
    # A service account, because a starting API server answers those with a 403 for a moment.
    reader = [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["list", "watch"]}]
    async with viewing(cluster.kubeconfig_for(cluster_rules=reader)) as view:

        def outcome():
            assert view.watch(WRAPPERS).state in (State.CURRENT, State.STALE)
            return verdict(workload(gpus=2), view.snapshot()).outcome

        assert outcome() is Outcome.NEVER_FITS
        cluster.plane.stop_api_server()
        await soon(lambda: outcome() is Outcome.UNKNOWN)

        starting = asyncio.create_task(asyncio.to_thread(cluster.plane.start_api_server))
        await soon(lambda: outcome() and starting.done())
        cluster.delete("Node", "small")
        cluster.add_node("large", gpus=2)
        await soon(lambda: outcome() is Outcome.STARTS_NOW)
        assert [node.name for node in view.snapshot().nodes] == ["large"]
