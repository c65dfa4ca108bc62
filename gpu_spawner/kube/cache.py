"""A list-and-watch cache of one kind, holding slim records rather than objects."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import msgspec

from gpu_spawner.core.messages.phrases import capitalised
from gpu_spawner.formats.kind import (
    MAX_NESTING,
    Fields,
    FormatError,
    Json,
    Kind,
    decode_json,
    pruned_json,
)
from gpu_spawner.kube.client import ApiError, Client

log = logging.getLogger(__name__)

R = TypeVar("R")

# Small pages bound both the memory of a first read and each stall of the event loop.
_PAGE = 200
_RETRY_OUTAGE = 1.5
_RETRY_REFUSAL = 10
_DOUBT_FOR = 20


class State(Enum):
    SYNCING = auto()
    CURRENT = auto()
    ABSENT = auto()  # the cluster does not serve this kind, so there are none
    FORBIDDEN = auto()
    STALE = auto()


class _Identity(Fields):
    name: str = ""
    namespace: str = ""
    resource_version: str = "0"
    next_page: str = msgspec.field(default="", name="continue")

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class _Header(Fields):
    metadata: _Identity


class _Page(_Header):
    items: list[msgspec.Raw] | None = None


class _Event(Fields):
    type: str
    object: msgspec.Raw


class Cache(Generic[R]):
    """One kind's records. `on_change` gets the old and new one, or two Nones if any may differ."""

    def __init__(
        self,
        client: Client,
        kind: Kind[R],
        on_change: Callable[[Any, Any], None],
        namespace: str = "",
    ) -> None:
        self.kind = kind
        self.records: dict[str, R] = {}
        self.state = State.SYNCING
        self.trouble = f"{kind.resource.plural} have not been read yet."
        self.changes = 0  # goes up with each, for whoever keeps something derived from the records
        self.answered = asyncio.Event()
        self._client = client
        self._on_change = on_change
        self._path = kind.resource.path(namespace)
        self._query = {
            "labelSelector": kind.label,
            "fieldSelector": f"metadata.name={kind.name}" if kind.name else kind.selector,
        }
        self._settled = State.SYNCING  # the last state that was not STALE
        self._refused_since = math.inf
        self._version = 0
        self._assumed: dict[str, int] = {}  # the versions of records that are ahead of the watch

    def assume(self, manifest: Json) -> None:
        """Take in an object that the API server has just returned, ahead of the watch."""
        raw = msgspec.json.encode(manifest)
        key, version, record = self._decode(raw)
        if version > max(self._version, self._assumed.get(key, 0)):
            self._assumed[key] = version
            self._store(key, record)

    async def run(self) -> None:
        while True:
            try:
                await self._list()
                while await self._watch():
                    pass
            except ApiError as error:
                await asyncio.sleep(self._fail(error) * random.uniform(0.5, 1))
            except (msgspec.DecodeError, ValueError) as error:
                await asyncio.sleep(self._fail(ApiError(0, f"the answer was cut short ({error})")))
            except Exception as error:
                # If this task ended, its last records would pass for current ones for ever.
                log.exception("Reading %s failed", self.kind.resource.plural)
                await asyncio.sleep(self._fail(ApiError(0, f"reading them failed ({error!r})")))

    async def _list(self) -> None:
        try:
            await self._list_pages()
        except ApiError as error:
            if error.status == 403 and self.kind.binds:
                # A right is checked before a kind is looked for. Anybody may list the kinds.
                served = await self._client.resources(self.kind.resource.api_version)
                if all(one["name"] != self.kind.resource.plural for one in served):
                    raise ApiError(404, "the cluster has no such kind") from error
            own = self.kind.resource.path(self._client.namespace)
            # On a shared cluster, a hub often has rights in its own namespace alone.
            first_time = self._settled in (State.SYNCING, State.FORBIDDEN)
            if not (error.status == 403 and self.kind.narrows and first_time and self._path != own):
                raise
            self._path = own
            await self._list_pages()

    async def _list_pages(self) -> None:
        records: dict[str, R] = {}
        query = {**self._query, "limit": str(_PAGE)}
        while True:
            body = await self._client.read("GET", self._path, query=query)
            page = decode_json(body, _Page)
            for raw in page.items or ():
                key, _, record = self._decode(raw)
                if record is not None:
                    records[key] = record
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._version = int(page.metadata.resource_version)
        self._assumed = {key: at for key, at in self._assumed.items() if at > self._version}
        records.update({key: self.records[key] for key in self._assumed if key in self.records})
        self.records = records
        self._anything_changed()

    async def _watch(self) -> bool:
        """Follow changes until the server hangs up. False if it is time to list again."""
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": str(self._version),
        }
        async with self._client.stream(self._path, query) as lines:
            self._become(State.CURRENT, "")
            async for line in lines:
                event = decode_json(line, _Event)
                if event.type == "ERROR":
                    # Usually an expired resourceVersion. The pause is for any other cause.
                    await asyncio.sleep(0.1)
                    return False
                self._apply(event)
        return True

    def _apply(self, event: _Event) -> None:
        if event.type in ("BOOKMARK", "DELETED"):
            meta = decode_json(event.object, _Header).metadata
            key, version, record = meta.key, int(meta.resource_version), None
        else:
            key, version, record = self._decode(event.object)
        self._version = version
        if event.type != "BOOKMARK" and version >= self._assumed.get(key, 0):
            self._assumed.pop(key, None)
            self._store(key, record)

    def _decode(self, raw: bytes | msgspec.Raw) -> tuple[str, int, R | None]:
        try:
            found = decode_json(raw, self.kind.fields)
            return found.metadata.key, int(found.metadata.resource_version), self.kind.read(found)
        except (msgspec.ValidationError, FormatError) as error:
            raw = pruned_json(raw, MAX_NESTING)
            meta = msgspec.json.decode(raw, type=_Header).metadata
            log.warning("%s %s cannot be read: %s", self.kind.resource.kind, meta.key, error)
            salvage = self.kind.salvage
            record = salvage(msgspec.json.decode(raw), str(error)) if salvage else None
            return meta.key, int(meta.resource_version), record

    def _store(self, key: str, record: R | None) -> None:
        old = self.records.get(key)
        if record is None:
            self.records.pop(key, None)
        else:
            self.records[key] = record
        if record != old:
            self.changes += 1
            self._on_change(old, record)

    def _fail(self, error: ApiError) -> float:
        """Note the failure, and say how long to wait before the next try."""
        plural = self.kind.resource.plural
        refusal = {404: State.ABSENT, 403: State.FORBIDDEN}.get(error.status)
        if not (refusal and self._believes(refusal)):
            self._become(State.STALE, f"{plural} cannot be read: {error.message}.")
            if not refusal:
                self._refused_since = math.inf
            return _RETRY_OUTAGE
        self.records = {}
        missing = f"permission to read {plural} is missing. Grant list and watch on them."
        self._become(refusal, missing if refusal is State.FORBIDDEN else "")
        return _RETRY_REFUSAL

    def _believes(self, refusal: State) -> bool:
        """Return whether a refusal has lasted. An API server that is starting refuses everyone.

        Taking that to mean "no queue" or "no quota" would open a way round both.
        """
        self._refused_since = min(self._refused_since, time.monotonic())
        lasted = time.monotonic() - self._refused_since
        return self.state is State.SYNCING or refusal is self._settled or lasted > _DOUBT_FOR

    def _become(self, state: State, trouble: str) -> None:
        changed = state is not self.state
        if changed and state is State.FORBIDDEN:
            level = logging.DEBUG if self.kind.optional else logging.WARNING
            log.log(level, "%s", capitalised(trouble))
        self.state, self.trouble = state, trouble
        self.answered.set()
        if state is not State.STALE:
            self._settled, self._refused_since = state, math.inf
        if changed:
            self._anything_changed()

    def _anything_changed(self) -> None:
        self.changes += 1
        self._on_change(None, None)
