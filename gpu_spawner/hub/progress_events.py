"""What a start has to tell its user, for any number of progress pages."""

import asyncio
from collections.abc import AsyncIterator
from html import escape

from gpu_spawner.formats.kind import Json


class Story:
    def __init__(self) -> None:
        self.notices: list[str] = []
        self._latest: Json | None = None
        self._over = False
        self._changed = asyncio.Event()

    def notice(self, message: str) -> None:
        """Something that stays true, so a page that is opened later is told too."""
        if message not in self.notices:
            self.notices.append(message)
            self._wake()

    def now(self, event: Json) -> None:
        """The state of the wait, which replaces the last."""
        self._latest = event
        self._wake()

    def end(self) -> None:
        """From here on, KubeSpawner reports on the pod."""
        self._latest, self._over = None, True
        self._wake()

    async def events(self) -> AsyncIterator[Json]:
        told, latest = 0, None
        while True:
            changed, over = self._changed, self._over
            for message in self.notices[told:]:
                told += 1
                yield {"message": message}
            if self._latest and self._latest != latest:
                latest = self._latest
                yield dict(latest)
            if over:
                return
            await changed.wait()

    def with_notices(self, ready: Json) -> Json:
        """A quick start is over before anybody asks for its progress."""
        return ready | {
            "message": " ".join([*self.notices, ready["message"]]),
            "html_message": " ".join([*map(escape, self.notices), ready["html_message"]]),
        }

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
