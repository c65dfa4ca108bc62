"""Publishing the line as a whole, so that one start does not cost a write for all who wait."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from gpu_spawner.core.messages.places import Place, with_moves
from gpu_spawner.formats import dispatcher_state
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.kind import seconds
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.threads import in_thread

log = logging.getLogger(__name__)

_AT_MOST_EVERY = 1
_RETRY_REFUSAL = 30


class Publisher:
    def __init__(self, client: Client, holder: str) -> None:
        self._client, self._holder = client, holder
        self._latest: Mapping[str, Place] | None = None
        self._offered = asyncio.Event()

    def offer(self, places: Mapping[str, Place]) -> None:
        """This replaces any line that has not been published yet."""
        self._latest = places
        self._offered.set()

    def withdraw(self) -> None:
        """While we cannot keep the line up to date, readers are better off working it out."""
        if self._latest is not None:
            self._latest = None
            self._offered.set()

    async def run(self) -> None:
        published, complaint = None, ""
        while True:
            await self._offered.wait()
            self._offered.clear()
            namespace, places = self._client.namespace, self._latest
            manifest = dispatcher_state.empty_line_manifest(namespace)
            if places is not None:
                manifest = await in_thread(
                    dispatcher_state.line_manifest, namespace, self._holder, places
                )
            if manifest == published:
                continue
            try:
                # It is created empty. An account that may create it but not update it would
                # otherwise leave readers with its first version for ever.
                if published is None and not await self._client.get(
                    CONFIG_MAPS, namespace, dispatcher_state.LINES.name
                ):
                    await config_map.write(
                        self._client, dispatcher_state.empty_line_manifest(namespace)
                    )
                await config_map.write(self._client, manifest)
                published, complaint, pause = manifest, "", _AT_MOST_EVERY
            except ApiError as error:
                if not error.transient and error.advice != complaint:
                    log.warning("Cannot publish the line: %s", complaint := error.advice)
                published, pause = None, _AT_MOST_EVERY if error.transient else _RETRY_REFUSAL
                self._offered.set()
            await asyncio.sleep(pause)


# WAS Noticing whose estimate an admin's control has moved.
class Moves:
    """It compares each full pass with the last. Admission does not depend on what it remembers."""

    def __init__(self) -> None:
        self._places: Mapping[str, Place] = {}
        self._controlled: dict[str, float] = {}  # when each uid last was

    def noted_in(
        self, places: Mapping[str, Place], wrappers: Iterable[Wrapper]
    ) -> Mapping[str, Place]:
        controlled = {
            one.meta.uid: seconds(one.status.controls.last_at)
            for one in wrappers
            if one.status.controls
        }
        new = dict(controlled.items() - self._controlled.items())
        self._places, self._controlled = with_moves(self._places, places, new), controlled
        return self._places
