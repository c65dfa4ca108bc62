"""The admission webhook as a process: its two routes, its metrics and its certificate."""

import asyncio
import logging
import signal
import ssl
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import ensure_claim_template, next_change
from gpu_spawner.kube.endpoints import listening
from gpu_spawner.queue import Queue, connect
from gpu_spawner.serving.capacity import CapacityCheck, capacity_in
from gpu_spawner.serving.policy import live_policy, watch_serving
from gpu_spawner.serving.queueing import Capabilities
from gpu_spawner.serving.reviews import Reviewer, answer, read_request

log = logging.getLogger(__name__)

# An update carries two objects, and the API server allows 3 MiB for each.
MAX_BODY = 8 * 2**20
_REFRESH_AT_MOST_EVERY = 0.2
_REFRESH_AT_LEAST_EVERY = 5

REGISTRY = CollectorRegistry()
REVIEWS = Counter(
    "gpu_spawner_reviews", "Admission reviews that were answered", ["allowed"], registry=REGISTRY
)

# Start each series at 0. Prometheus would see no increase in one that first appeared at 1.
for allowed in ("true", "false"):
    REVIEWS.labels(allowed)


async def serve(host: str, port: int, certificate: "Certificate") -> None:
    """Serve until SIGINT or SIGTERM. The port opens only once the cluster has been read."""
    async with connect() as queue:
        await watch_serving(queue.cluster)
        webhook = Webhook(queue)
        await webhook.reviewer(queue.cluster.client.namespace)
        stop = asyncio.Event()
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, stop.set)
        routes = web.Application(client_max_size=MAX_BODY)
        routes.add_routes(web.post(path, webhook.handle) for path in ("/mutate", "/validate"))
        async with listening(host, port, REGISTRY, routes, certificate.context):
            log.info("Serving on https://%s:%d", host, port)
            async with asyncio.TaskGroup() as tasks:
                upkeep = [tasks.create_task(one.keep_current()) for one in (webhook, certificate)]
                await stop.wait()
                for task in upkeep:
                    task.cancel()


class Webhook:
    """Answers reviews over HTTP, from capacity checks that it keeps ready."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        # Namespaces that have the same back end and dispatcher share one, kept with its namespace.
        self._checks: dict[object, tuple[str, CapacityCheck]] = {}

    async def reviewer(self, namespace: str) -> Reviewer:
        queue, key = self._queue, self._key(namespace)
        known = self._checks.get(key)
        capacity = known[1] if known else await capacity_in(queue, namespace)
        self._checks.setdefault(key, (namespace, capacity))
        policy = live_policy(queue.cluster, capacity)
        return Reviewer(policy, self._capabilities)

    def _capabilities(self, namespace: str) -> Capabilities:
        backend = self._queue.selection.for_pods(namespace)
        return None if backend.queues and not backend.usable else backend.capabilities

    def _key(self, namespace: str) -> object:
        backend = self._queue.selection.for_pods(namespace)
        return backend, backend.scope(namespace)

    async def keep_current(self) -> None:
        """Count room between reviews, so that none has to. The dispatcher has the last word."""
        with self._queue.cluster.changes() as changed:
            while True:
                await next_change(changed, _REFRESH_AT_LEAST_EVERY)
                with suppress(ApiError):
                    await self._queue.selection.refresh()
                self._checks = {
                    self._key(namespace): (namespace, await capacity_in(self._queue, namespace))
                    for namespace, _ in list(self._checks.values())
                }
                await asyncio.sleep(_REFRESH_AT_MOST_EVERY)

    async def handle(self, request: web.Request) -> web.Response:
        try:
            review = read_request(await request.read())
        except FormatError as error:
            return web.Response(status=400, text=str(error))
        except web.HTTPRequestEntityTooLarge:
            return web.Response(status=413, text=f"A review may be at most {MAX_BODY >> 20} MiB.")
        reviewer = await self.reviewer(review.namespace)
        if request.path == "/validate":
            answered = reviewer.validate(review)
            REVIEWS.labels(str(answered["response"]["allowed"]).lower()).inc()
            return web.json_response(answered)
        answered = reviewer.mutate(review)
        try:
            for template in reviewer.templates:
                await ensure_claim_template(self._queue.cluster, review.namespace, template)
        except ApiError as error:
            answered = answer(review, refusal=f"Its GPUs cannot be claimed: {error.advice}")
        return web.json_response(answered)


class Certificate:
    """A TLS certificate that follows its files. A connection gets the last pair that loaded."""

    def __init__(self, cert: Path, key: Path) -> None:
        self._files = cert, key
        self._tried = self._content()
        self.context = self._current = self._load()
        # Loading over the old pair would leave it in use if the new key is of another type.
        self.context.sni_callback = self._use_current

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current

    def _content(self) -> bytes:
        try:
            return b"".join(file.read_bytes() for file in self._files)
        except OSError:
            return b""

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(*self._files, password="")
        log.info("Loaded the certificate %s", self._files[0])
        return context

    async def keep_current(self) -> None:
        while True:
            await asyncio.sleep(1)
            if (content := self._content()) != self._tried:
                self._tried = content
                try:
                    self._current = self._load()
                except OSError as error:
                    log.warning("Keeping the old certificate. The new one is unusable: %s", error)
