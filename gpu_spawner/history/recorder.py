"""Recording in the background. Watching never waits for the database, and no start does."""

import asyncio
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace
from sqlalchemy import Connection

from gpu_spawner.history import gaps, importing, store
from gpu_spawner.history.database import FILE_NAME, Address, HistoryError
from gpu_spawner.history.gaps import Coverage, Receipt
from gpu_spawner.history.observations import (
    SPOOL_FILE,
    Backlog,
    Observation,
    read_spool,
    write_spool,
)
from gpu_spawner.history.schema import Cause, Gap, Run
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.threads import in_thread

log = logging.getLogger(__name__)

_INTERVAL, _LONGEST_INTERVAL = 1, 5
_REST = 10  # after a look, in multiples of the processor time that it took
_RETRY = 2
_CHECK_EVERY = 10  # for a loss or a file to bring in, while there is nothing to save
_PUBLISH_EVERY = 60  # a receipt in which only the latest time has changed
_IMPORT_AGAIN_AFTER = 60
_PRUNE_EVERY = 3600


class Writer:
    """Saves backlogs, and accounts for what it could not save. It blocks, so it runs in a thread.

    `retention` is in seconds, and 0 keeps runs for ever. `directory` has the spool, the receipt and
    any file to bring in.
    """

    def __init__(self, address: Address, retention: float, directory: Path) -> None:
        self.receipt = gaps.read_receipt(directory)
        self.gaps: list[Gap] = []  # as the history last had them
        self.import_problem = ""
        self.needs_everything = False  # whether the history has changed behind the watcher's back
        self._address, self._retention, self._directory = address, retention, directory
        self._store: store.Store | None = None
        self._lock = threading.Lock()
        self._spool = directory / SPOOL_FILE
        self._unsaved = read_spool(self._spool)
        self._prune_at = self._import_at = 0.0

    def resume(self, in_cluster: Receipt) -> None:
        """Carry on from the last receipt of the process before this one."""
        last = self.receipt = max(self.receipt, in_cluster, key=lambda one: one.written)
        dropped = last.dropped
        if last.unsaved_since and not (last.spooled and self._unsaved):
            since = dropped.since if dropped else last.unsaved_since
            dropped = Gap(Cause.DROPPED, since, time.time())
            log.error("%s", gaps.describe([dropped]))
        self._note(
            history=self._address.title,
            dropped=dropped,
            unsaved_since=self._unsaved.since,
            spooled=True,
        )

    def save(self, new: Backlog) -> None:
        """Save this and any earlier backlog. After a failure, the rest is kept in the spool."""
        with self._lock:
            self._unsaved.extend(new)
            try:
                self._catch_up()
            finally:
                if not self._unsaved:
                    # In this order, or a kill between the two would look like a lost spool.
                    self._note(unsaved_since=0)
                    write_spool(self._spool, self._unsaved)
                elif new or not self.receipt.spooled:
                    spooled = write_spool(self._spool, self._unsaved)
                    self._note(unsaved_since=self._unsaved.since, spooled=spooled)

    def _catch_up(self) -> None:
        history = self._store = self._store or store.Store(self._address)
        history.create()
        self._bring_in_file(history)
        self._note_gaps(history)
        self._unsaved.save(history)
        first = self.receipt.first
        if (now := time.time()) >= self._prune_at:
            if self._retention:
                history.prune(now - self._retention)
            first, self._prune_at = 0, now + min(_PRUNE_EVERY, self._retention or _PRUNE_EVERY)
        with history.reading() as connection:
            # Erasures are read first, so that one which lands just now still explains a fall.
            held = Coverage.read(connection)
            self.gaps = held.gaps
            # If it has just been emptied, the receipt stays as it is for the next save to notice.
            if not self._loss(connection, held):
                self._note(first=first or held.first(connection), latest=held.latest)

    def _bring_in_file(self, history: store.Store) -> None:
        """Import any history file into the server. A failure does not hold up the recording."""
        file = self._directory / FILE_NAME
        if self._address.file or not os.access(file, os.F_OK):
            self.import_problem, self._import_at = "", 0
        elif time.time() >= self._import_at:
            self._note(unimported=True)
            try:
                count = importing.bring_in(file, history)
            except HistoryError as error:
                problem = f"{file} cannot be brought into {self._address.title}. {error}"
                if problem != self.import_problem:
                    log.error("%s", problem)
                self.import_problem, self._import_at = problem, time.time() + _IMPORT_AGAIN_AFTER
            else:
                log.info("Brought %d runs from %s into %s.", count, file, self._address.title)
                self.import_problem, self._prune_at, self.needs_everything = "", 0, True
        self._note(unimported=bool(self.import_problem))

    def _note_gaps(self, history: store.Store) -> None:
        """Record any loss, before a new run is written and makes the history look up to date."""
        with history.reading() as connection:
            lost = self._loss(connection, Coverage.read(connection))
        if found := [gap for gap in (lost, self.receipt.dropped) if gap]:
            with history.writing() as connection:
                for gap in found:
                    store.note_gap(connection, gap)
            self._note(dropped=None)
        if lost:
            log.error("%s The history is %s.", gaps.describe([lost]), self._address.title)
            self.needs_everything = True

    def _loss(self, connection: Connection, held: Coverage) -> Gap | None:
        lost = held.loss(self.receipt)
        is_pruned = lost and self._retention and lost.until < time.time() - self._retention
        return None if is_pruned else lost

    def _note(self, **changes: object) -> None:
        """Change these fields of the receipt, and write its file."""
        if (receipt := replace(self.receipt, **changes)) != self.receipt:
            self.receipt = replace(receipt, written=max(time.time(), receipt.written + 1e-3))
            gaps.write_receipt(self._directory, self.receipt)


class Recorder:
    """Runs three loops in the hub: looking for runs, saving them, and publishing the receipt."""

    def __init__(self, watcher: Watcher, writer: Writer, in_cluster: gaps.ReceiptInCluster) -> None:
        self.watcher, self.writer = watcher, writer
        self._in_cluster, self._published = in_cluster, Receipt()
        self._failure = ""  # why the last attempt to save failed
        self._new, self._has_new, self._has_saved = Backlog(), asyncio.Event(), asyncio.Event()

    @property
    def problem(self) -> str:
        """Why there are runs that cannot be put in the history for now."""
        return self._failure or self.writer.import_problem

    def add(self, run: Run) -> None:
        """Record a request that is over, and that left nothing in the cluster to be seen."""
        self._new.add(Observation(run))
        self._has_new.set()

    async def run(self) -> None:
        self._published = await self._in_cluster.read()
        await in_thread(self.writer.resume, self._published)
        try:
            await asyncio.gather(self._keep_looking(), self._keep_saving(), self._keep_publishing())
        except asyncio.CancelledError:
            await self._look()
            await self._save()
            with suppress(ApiError, TimeoutError):
                await asyncio.wait_for(self._publish(), _RETRY)
            raise

    async def _keep_looking(self) -> None:
        while True:
            began = time.process_time()
            await self._look()
            rest = _REST * (time.process_time() - began)
            await asyncio.sleep(min(max(_INTERVAL, rest), _LONGEST_INTERVAL))

    async def _look(self) -> None:
        try:
            found = await self.watcher.look()
        except Exception:
            log.exception("gpu-spawner could not look for runs to record this time")
            return
        if found:
            self._new.extend(found)
            self._has_new.set()

    async def _keep_saving(self) -> None:
        while True:
            await self._save()
            if self._failure:
                await asyncio.sleep(_RETRY)
            else:
                await next_change(self._has_new, _CHECK_EVERY)

    async def _save(self) -> None:
        new, self._new, failed_before = self._new, Backlog(), self._failure
        try:
            await in_thread(self.writer.save, new)
            self._failure = ""
        except Exception as error:
            self._failure = str(error)
            if not failed_before:
                is_bug = not isinstance(error, HistoryError)
                log.warning("%s Runs are kept, to be saved later.", error, exc_info=is_bug)
        if failed_before and not self._failure:
            log.info("The history can be written again, and the runs that were kept are saved.")
        if self.writer.needs_everything:
            self.writer.needs_everything = False
            self.watcher.start_over()
        self._has_saved.set()

    async def _keep_publishing(self) -> None:
        while True:
            await next_change(self._has_saved)
            receipt, last = self.writer.receipt, self._published
            is_routine = replace(receipt, written=last.written, latest=last.latest) == last
            if is_routine and time.time() < last.written + _PUBLISH_EVERY:
                continue
            try:
                await self._publish()
            except ApiError as error:
                may_pass = error.transient or error.status == 409
                await asyncio.sleep(_RETRY if may_pass else _PUBLISH_EVERY)

    async def _publish(self) -> None:
        if (receipt := self.writer.receipt) != self._published:
            await self._in_cluster.write(receipt)
            self._published = receipt
