"""A loopback relay to the real API server, through which a test can make the network misbehave."""

import asyncio
import threading
from contextlib import contextmanager, suppress

import aiohttp
import yaml
from aiohttp import web

from gpu_spawner.demo.process import LOOPBACK, free_ports
from tests.support.waiting import PATIENCE

ACCEPTED = web.RequestKey("accepted", bool)
BREAK, HANG = "break", "hang"


class Relay:
    """A test sets `before` and `after`, each of which is called with every request.

    `before` may return a response to give in the API server's place, or another path to ask for.
    `after` may return BREAK or HANG, to lose the answer to a request that has had its effect.
    The watches of the plurals in `lagging` deliver nothing for as long as they are in it.
    """

    def __init__(self, cluster):
        self.before = self.after = lambda request: None
        self.lagging = set()
        self._config = yaml.safe_load(cluster.kubeconfig.read_text())
        self._upstream = cluster.plane.url
        self.kubeconfig = cluster.kubeconfig.with_name("relayed")
        self._token = self._config["users"][0]["user"]["token"]

    @contextmanager
    def running(self):
        (port,) = free_ports(1)
        self._config["clusters"][0]["cluster"] = {"server": f"http://{LOOPBACK}:{port}"}
        self.kubeconfig.write_text(yaml.safe_dump(self._config))
        listening, self._stop = threading.Event(), threading.Event()
        serving = self._serve(port, listening)
        thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        thread.start()
        assert listening.wait(PATIENCE), "the relay did not start"
        try:
            yield self
        finally:
            self._stop.set()
            thread.join()

    async def _serve(self, port, listening):
        connector = aiohttp.TCPConnector(ssl=False, limit=0)
        async with aiohttp.ClientSession(connector=connector) as self._session:
            server = web.Server(self._relay, handler_cancellation=True)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, LOOPBACK, port).start()
            listening.set()
            await asyncio.to_thread(self._stop.wait)
            await runner.cleanup()

    async def _relay(self, request):
        instead = self.before(request)
        if isinstance(instead, web.Response):
            return instead
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": request.content_type}
        url, body = self._upstream + (instead or request.raw_path), await request.read()
        async with self._session.request(
            request.method, url, data=body or None, headers=headers
        ) as real:
            response = web.StreamResponse(status=real.status)
            request[ACCEPTED] = real.ok
            if loss := self.after(request):
                if loss == HANG:
                    await asyncio.Event().wait()
                request.transport.close()
                return response
            with suppress(ConnectionError):
                await response.prepare(request)
                async for chunk in real.content.iter_any():
                    while self._lags(request):  # noqa: ASYNC110
                        await asyncio.sleep(0.02)
                    await response.write(chunk)
            return response

    def _lags(self, request):
        return "watch" in request.query and request.path.rpartition("/")[2] in self.lagging


def is_write(request):
    """Of anything but the Lease. A review stores nothing."""
    return request.method != "GET" and not ("/leases" in request.path or "reviews" in request.path)
