"""A watch on which nothing happens, with the limits that we ship."""

import asyncio
from contextlib import AsyncExitStack

from gpu_spawner.kube.cache import Cache, State
from gpu_spawner.kube.client import Client
from tests.kube.test_cache import COLOURS, coloured, colours
from tests.support.waiting import soon


async def test_a_watch_without_bookmarks_is_renewed_with_no_outage(cluster, relay):
    requests, states = [], set()

    def without_bookmarks(request):
        requests.append("watch" if "watch" in request.query else "list")
        return str(request.rel_url.update_query(allowWatchBookmarks="false"))

    relay.before = without_bookmarks
    async with await Client.connect(relay.kubeconfig) as client, AsyncExitStack() as stack:
        cache = Cache(client, COLOURS, lambda *_: states.add(cache.state), cluster.namespace)
        stack.callback(asyncio.create_task(cache.run()).cancel)
        await soon(lambda: len(requests) > 2, timeout=120)
        cluster.create(coloured("door", "red"))
        await soon(lambda: colours(cache) == {"door": "red"})
    assert requests == ["list", "watch", "watch"]
    assert states == {State.SYNCING, State.CURRENT}
