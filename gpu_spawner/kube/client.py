"""Requests to the API server, as JSON. kubernetes_asyncio supplies credentials and transport."""

import asyncio
import copy
import inspect
import math
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Self
from urllib.parse import quote

import aiohttp
import msgspec
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_fixed

from gpu_spawner.core.messages.phrases import capitalised
from gpu_spawner.formats.kind import Json, Resource, decode_json
from gpu_spawner.kube import credentials

_REQUEST = aiohttp.ClientTimeout(total=35)
# The API promises no bookmarks, but it does end a watch when it was asked to. Each is asked to end
# before the limit on a read, so a silence that reaches that limit is a dead connection.
_WATCH_SECONDS = (60, 80)
_STREAM = aiohttp.ClientTimeout(sock_connect=5, sock_read=90)
_ACCESS_REVIEWS = Resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", namespaced=False)
_SELF_REVIEWS = Resource("authentication.k8s.io/v1", "SelfSubjectReview", namespaced=False)
_ATTEMPTS = 5
_LONGEST_RETRY_AFTER = 10
# Longer than a dispatcher takes to renew its Lease, so that where one runs nothing need be asked.
_QUIET = 4
_ANSWER_WITHIN = 3
_LOOK_AGAIN = 0.5
# The API server's refusals are all a 403, and only the wording tells them apart.
_PASSING = ("exceeded quota: ", "status unknown for quota: ", "error looking up service account")
_PREAMBLE = re.compile(r'^\S+ "[^"]*" is (forbidden|invalid): ')
_POLICY = re.compile(r"^(ValidatingAdmissionPolicy|admission webhook) .*? denied (the )?request: ")


class ApiError(Exception):
    """A failed request. `status` is 0 if no answer came, and a write may then have been made."""

    def __init__(self, status: int, message: str, retry_after: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500

    @property
    def advice(self) -> str:
        """One line that says what went wrong and what to do."""
        fix = {
            0: "Check the cluster's address in your kubeconfig, and that it is up.",
            401: "Log in to the cluster again.",
            403: "Ask a cluster admin to allow it.",
        }.get(self.status, "")
        return f"{capitalised(self.message).rstrip('.')}. {fix}".strip()


def is_temporary_refusal(message: str) -> bool:
    """Return whether the same request may succeed later, unlike one that a policy denied."""
    return any(words in message for words in _PASSING)


def is_rbac_refusal(message: str) -> bool:
    """Return whether RBAC refused the caller, before admission saw the object."""
    return " cannot create resource " in message


def refusal_reason(message: str) -> str:
    """Return the part that a policy's author wrote for the person who is refused."""
    return _POLICY.sub("", _PREAMBLE.sub("", message))


def is_transient(error: BaseException) -> bool:
    return isinstance(error, ApiError) and error.transient


def _on_status(status: int) -> retry_if_exception:
    return retry_if_exception(lambda error: isinstance(error, ApiError) and error.status == status)


def _as_asked(attempt: Any) -> float:
    return float(min(attempt.outcome.exception().retry_after, _LONGEST_RETRY_AFTER))


retry_through_outage = retry(retry=retry_if_exception(is_transient), wait=wait_fixed(1))
retry_on_conflict = retry(retry=_on_status(409), stop=stop_after_attempt(_ATTEMPTS), reraise=True)
_retry_if_throttled = retry(
    retry=_on_status(429), wait=_as_asked, stop=stop_after_attempt(_ATTEMPTS), reraise=True
)


class Client:
    def __init__(
        self,
        configuration: Configuration,
        namespace: str,
        kubeconfig: credentials.Kubeconfig = None,
    ) -> None:
        self.namespace = namespace
        self.liveness = LivenessProbe(self._ask_for_anything)
        self._patient = True
        self._configuration = configuration
        self._kubeconfig = kubeconfig
        self._transport = RESTClientObject(configuration)
        self._before_write: Callable[[], None] = lambda: None
        self._around_request: Callable[[], AbstractContextManager[None]] = nullcontext
        self._discovered: dict[tuple[str, str], Resource] = {}

    @classmethod
    async def connect(cls, kubeconfig: credentials.Kubeconfig = None) -> Self:
        return cls(
            await credentials.load(kubeconfig), credentials.own_namespace(kubeconfig), kubeconfig
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.liveness.stop_asking()
        await self._transport.close()

    def guarded(self, before_write: Callable[[], None]) -> Self:
        """Return a copy that calls `before_write` last thing before each write is sent."""
        return self._with(_before_write=before_write)

    def observed(self, around_request: Callable[[], AbstractContextManager[None]]) -> Self:
        """Return a copy that makes each request, except a watch, inside `around_request()`."""
        return self._with(_around_request=around_request)

    def with_patience(self, patient: bool) -> Self:
        """Return a copy. If not patient, it fails within seconds once the server hangs."""
        return self._with(_patient=patient)

    def _with(self, **attributes: object) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    async def get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        try:
            return await self._json("GET", resource.path(namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def select(
        self, resource: Resource, namespace: str = "", fields: str = "", labels: str = ""
    ) -> list[Json]:
        """List a selection that is known to be small. Anything else belongs in a cache."""
        query = {"fieldSelector": fields, "labelSelector": labels}
        listing = await self._json("GET", resource.path(namespace), query=query)
        return list(listing.get("items") or ())

    async def create(self, resource: Resource, manifest: Json, dry_run: bool = False) -> Json:
        path = resource.path(manifest["metadata"].get("namespace", ""))
        return await self._json("POST", path, manifest, {"dryRun": "All"} if dry_run else {})

    async def replace(self, resource: Resource, manifest: Json) -> Json:
        meta = manifest["metadata"]
        return await self._json("PUT", resource.path(meta["namespace"], meta["name"]), manifest)

    async def replace_status(self, resource: Resource, manifest: Json) -> Json:
        meta = manifest["metadata"]
        path = resource.path(meta["namespace"], meta["name"], "status")
        return await self._json("PUT", path, manifest)

    async def patch(
        self, resource: Resource, namespace: str, name: str, merge: Json, subresource: str = ""
    ) -> Json:
        return await self._json("PATCH", resource.path(namespace, name, subresource), merge)

    async def delete(
        self, resource: Resource, namespace: str, name: str, uid: str = "", grace: int | None = None
    ) -> None:
        """Delete it and its dependents, unless it is gone or `uid` shows it to be another."""
        options = {
            "propagationPolicy": "Background",
            "preconditions": {"uid": uid or None},
            "gracePeriodSeconds": grace,
        }
        try:
            await self.read("DELETE", resource.path(namespace, name), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def may(
        self, verb: str, resource: Resource, namespace: str = "", subresource: str = ""
    ) -> bool:
        asked = {"verb": verb, "group": resource.group, "resource": resource.plural}
        spec = {"resourceAttributes": asked | {"namespace": namespace, "subresource": subresource}}
        review = await self.create(_ACCESS_REVIEWS, {"metadata": {}, "spec": spec})
        return bool(review["status"]["allowed"])

    async def username(self) -> str:
        """Return who the API server takes us for."""
        review = await self.create(_SELF_REVIEWS, {"metadata": {}})
        return str(review["status"]["userInfo"]["username"])

    async def resources(self, api_version: str) -> list[Json]:
        """Return what discovery lists for one version of one group."""
        listing = await self._json("GET", Resource(api_version, "").path()[:-1])
        return [found for found in listing.get("resources", ()) if "/" not in found["name"]]

    async def discover(self, api_version: str, kind: str) -> Resource:
        if (api_version, kind) not in self._discovered:
            for found in await self.resources(api_version):
                resource = Resource(api_version, found["kind"], found["name"], found["namespaced"])
                self._discovered[api_version, resource.kind] = resource
        if (api_version, kind) not in self._discovered:
            raise ApiError(404, f"the cluster does not serve {api_version}/{kind}")
        return self._discovered[api_version, kind]

    async def read(
        self,
        method: str,
        path: Sequence[str],
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
    ) -> bytes:
        try:
            with self._around_request():
                async with (
                    nullcontext() if self._patient else self.liveness.unless_silent(),
                    self._open(method, path, body, query or {}, _REQUEST) as response,
                ):
                    return await response.read()
        except TimeoutError as error:
            raise self._no_answer(error) from error

    @asynccontextmanager
    async def stream(
        self, path: Sequence[str], query: Mapping[str, str]
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the lines of a watch, which the server ends after a minute or so."""
        query = {**query, "timeoutSeconds": str(random.randint(*_WATCH_SECONDS))}
        async with self._open("GET", path, None, query, _STREAM) as response:
            yield _lines(response.content, self.liveness)

    async def _ask_for_anything(self) -> None:
        # Any answer shows that the server is there, even a refusal.
        with suppress(ApiError):
            await self.read("GET", ["version"])

    async def _json(
        self,
        method: str,
        path: Sequence[str],
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Json:
        return decode_json(await self.read(method, path, body, query), Json)

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: Sequence[str],
        body: Json | None,
        query: Mapping[str, str],
        limit: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # A name of ".." would be resolved on the way, and address the object above.
        if not {".", ".."}.isdisjoint(path):
            raise ApiError(422, f"{'/'.join(path)} is not a valid name")
        send = partial(self._send, method, path, body, query, limit)
        try:
            try:
                response = await send()
            except ApiError as error:
                if error.status != 401:
                    raise
                await self._reload_token()
                response = await send()
            async with response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._no_answer(error) from error

    def _no_answer(self, error: Exception) -> ApiError:
        cause = str(error) or "it timed out"
        return ApiError(0, f"the API server at {self._configuration.host} did not answer ({cause})")

    @_retry_if_throttled
    async def _send(
        self,
        method: str,
        path: Sequence[str],
        body: Json | None,
        query: Mapping[str, str],
        limit: aiohttp.ClientTimeout,
    ) -> Any:
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content, "User-Agent": "gpu-spawner"}
        # An in-cluster token is rotated, so it is asked for each time.
        settings: Any = self._configuration.auth_settings()
        # This is not a coroutine in the kubernetes_asyncio that older hub images have.
        for setting in (await settings if inspect.isawaitable(settings) else settings).values():
            headers[setting["key"]] = setting["value"]
        if method != "GET":
            self._before_write()
        host = str(self._configuration.host).rstrip("/")
        response: Any = await self._transport.request(
            method,
            "/".join([host, *(quote(part, safe="") for part in path)]),
            query_params={key: value for key, value in query.items() if value},
            headers=headers,
            body=body,
            _preload_content=False,
            _request_timeout=limit,
        )
        self.liveness.heard()
        if response.ok:
            return response
        async with response:
            wait, message = response.headers.get("Retry-After", ""), _message(await response.read())
        raise ApiError(response.status, message, int(wait) if wait.isdecimal() else 1)

    async def _reload_token(self) -> None:
        with suppress(credentials.NoCluster):
            fresh = await credentials.load(self._kubeconfig)
            self._configuration.api_key = fresh.api_key
            self._configuration.refresh_api_key_hook = fresh.refresh_api_key_hook


async def _lines(content: aiohttp.StreamReader, probe: "LivenessProbe") -> AsyncIterator[bytes]:
    """Yield lines of any length. One large object can pass the limit of aiohttp's iterator."""
    rest = b""
    async for chunk in content.iter_any():
        probe.heard()
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line


class _Failure(msgspec.Struct):
    message: str


def _message(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_Failure).message
    except msgspec.DecodeError:
        return body[:200].decode(errors="replace").strip()


class LivenessProbe:
    """Tells whether the API server is answering.

    One that hangs keeps its connections open, so no watch fails and the cluster only looks quiet.
    `ask` makes a cheap request. The client calls `heard` for every answer and watch event.
    """

    def __init__(self, ask: Callable[[], Awaitable[None]]) -> None:
        self._ask = ask
        self._heard_at = time.monotonic()
        self._silent_from = math.inf
        self._resumed_at = -math.inf
        self._asking: asyncio.Task[None] | None = None

    @property
    def silent(self) -> bool:
        """Whether it was asked, and has had its time to answer. This asks nothing itself."""
        return time.monotonic() >= self._silent_from

    def was_silent(self, within: float) -> bool:
        return self.silent or time.monotonic() < self._resumed_at + within

    def heard(self) -> None:
        self._heard_at = time.monotonic()
        if self.silent:
            self._resumed_at = self._heard_at
        self._silent_from = math.inf
        if self._asking is not asyncio.current_task():
            self.stop_asking()

    def stop_asking(self) -> None:
        if self._asking:
            self._asking.cancel()
            self._asking = None

    async def answering(self) -> bool:
        """Return whether the server answers, asking if it is quiet. Callers share a request."""
        now = time.monotonic()
        if self._silent_from == math.inf and now > self._heard_at + _QUIET:
            self._silent_from = now + _ANSWER_WITHIN
            self._asking = asyncio.create_task(self._ask_until_heard())
        if self._asking and now < self._silent_from < math.inf:
            await asyncio.wait([self._asking], timeout=self._silent_from - now)
        return self._silent_from == math.inf

    @asynccontextmanager
    async def unless_silent(self) -> AsyncIterator[None]:
        """Raise TimeoutError once it answers nobody. A request that is only slow may go on."""

        async def give_up_on_silence() -> None:
            while True:
                await asyncio.sleep(_LOOK_AGAIN)
                if not await self.answering():
                    return limit.reschedule(0)

        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(give_up_on_silence())
            try:
                yield
            finally:
                watching.cancel()

    async def _ask_until_heard(self) -> None:
        await self._ask()
        while self._silent_from < math.inf:
            await asyncio.sleep(_LOOK_AGAIN)
            await self._ask()
