"""The dispatcher's metrics, and the port that serves them when it is asked for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.aiohttp import make_aiohttp_handler

from gpu_spawner.core.line import Line
from gpu_spawner.queue.gauges import WAIT_BUCKETS, Gauges


@dataclass
class _Latest:
    line: Line | None = None  # None on a standby


LATEST = _Latest()
REGISTRY = CollectorRegistry()
REGISTRY.register(Gauges(lambda: LATEST.line))

WAIT = Histogram(
    "gpu_spawner_admission_wait_seconds",
    "From a workload's creation to its admission",
    buckets=WAIT_BUCKETS,
    registry=REGISTRY,
)
SCALE_UPS = Counter(
    "gpu_spawner_scale_up_nodes", "Nodes asked of a pool", ["pool"], registry=REGISTRY
)
SCALE_UP_FAILURES = Counter(
    "gpu_spawner_scale_up_failures", "Times that no node came", ["pool"], registry=REGISTRY
)


@asynccontextmanager
async def served(host: str, port: int) -> AsyncIterator[None]:
    async def healthy(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    application = web.Application()
    application.router.add_get("/healthz", healthy)
    application.router.add_get("/metrics", make_aiohttp_handler(REGISTRY))
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()
