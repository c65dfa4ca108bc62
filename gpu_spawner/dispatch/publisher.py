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
    """Keeps the ConfigMap of the line up to date. Admission does not depend on it."""

    def __init__(self, client: Client, holder: str) -> None:
        self._client, self._holder = client, holder
        self._places: Mapping[str, Place] = {}
        self._controlled: dict[str, float] = {}  # when an admin last acted on each uid
        self._withdrawn = True
        self._changed = asyncio.Event()

    def submit(self, places: Mapping[str, Place], wrappers: Iterable[Wrapper]) -> None:
        """Publish this line next, with a word to those whom an admin's control has moved."""
        controlled = {
            one.meta.uid: seconds(one.status.controls.last_at)
            for one in wrappers
            if one.status.controls
        }
        new = dict(controlled.items() - self._controlled.items())
        self._places, self._controlled = with_moves(self._places, places, new), controlled
        self._withdrawn = False
        self._changed.set()

    def withdraw(self) -> None:
        """Empty the published line, so that readers do not believe one that is out of date."""
        if not self._withdrawn:
            self._withdrawn = True
            self._changed.set()

    async def run(self) -> None:
        client, namespace = self._client, self._client.namespace
        empty, name = dispatcher_state.empty_line_manifest(namespace), dispatcher_state.LINES.name
        published, complaint = None, ""
        while True:
            await self._changed.wait()
            self._changed.clear()
            manifest = empty
            if not self._withdrawn:
                line = namespace, self._holder, self._places
                manifest = await in_thread(dispatcher_state.line_manifest, *line)
            if manifest == published:
                continue
            try:
                # It is created empty. An account that may create it but not update it would
                # otherwise leave readers with its first version for ever.
                if published is None and not await client.get(CONFIG_MAPS, namespace, name):
                    await config_map.write(client, empty)
                await config_map.write(client, manifest)
                published, complaint, pause = manifest, "", _AT_MOST_EVERY
            except ApiError as error:
                if not error.transient and error.advice != complaint:
                    log.warning("Cannot publish the line: %s", complaint := error.advice)
                published, pause = None, _AT_MOST_EVERY if error.transient else _RETRY_REFUSAL
                self._changed.set()
            await asyncio.sleep(pause)
