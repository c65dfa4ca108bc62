"""The progress events of one start, which any number of progress pages may follow."""

import asyncio
from collections.abc import AsyncIterator

from markupsafe import Markup, escape

from gpu_spawner.formats.kind import Json


def as_event(message: str) -> Json:
    """A message is plain text, unless it is `Markup`, as one with a `clock.time_tag` is."""
    text = message.striptags() if isinstance(message, Markup) else message
    return {"message": text, "html_message": str(escape(message))}


class ProgressEvents:
    """Notices, which are all kept, and the status of the wait, of which only the latest is."""

    def __init__(self) -> None:
        self.notices: list[str] = []
        self.lasting_notices: list[str] = []  # those that hold for as long as the server runs
        self._status: Json | None = None
        self._over = False
        self._changed = asyncio.Event()

    def notice(self, message: str) -> None:
        """Add a message that every page is sent, including one that is opened later."""
        if message not in self.notices:
            self.notices.append(message)
            self._wake()

    def lasting_notice(self, message: str) -> None:
        """Add a notice that the server is not quite what was asked for, or remembered."""
        if message not in self.lasting_notices:
            self.lasting_notices.append(message)
        self.notice(message)

    def timeless_notices(self) -> list[str]:
        """Those that hold no time of day, which a server's status gives as a field instead."""
        return [notice for notice in self.notices if not isinstance(notice, Markup)]

    def set_status(self, event: Json) -> None:
        """Replace the event that describes the wait."""
        self._status = event
        self._wake()

    def end(self) -> None:
        """End our events, so that KubeSpawner's events about the pod can follow."""
        self._status, self._over = None, True
        self._wake()

    async def follow(self) -> AsyncIterator[Json]:
        sent, latest = 0, None
        while True:
            changed, over = self._changed, self._over
            for message in self.notices[sent:]:
                sent += 1
                yield as_event(message)
            if self._status and self._status != latest:
                latest = self._status
                yield dict(latest)
            if over:
                return
            await changed.wait()

    def with_notices(self, ready: Json) -> Json:
        """Add the notices to the hub's "ready" event.

        A page that asks for progress after a quick start has finished gets no other event.
        """
        events = [*map(as_event, self.notices), ready]
        return ready | {
            key: " ".join(event[key] for event in events) for key in ("message", "html_message")
        }

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
