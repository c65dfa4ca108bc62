"""A start that is refused, or that fails for what its user chose, is not the hub's failure."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tornado.web import HTTPError

from gpu_spawner.core.messages import users
from gpu_spawner.core.model.resources import NOTHING
from gpu_spawner.formats.kind import Json
from gpu_spawner.history.schema import End
from gpu_spawner.hub import metrics
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.lifecycle import history
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.upstream.hub_limits import HubLimits


class Failures:
    """It keeps the hub from counting such a start, and from replaying its options."""

    def __init__(self, spawner: SpawnerBase, hub_limits: HubLimits) -> None:
        self.typed: Json = {}  # unlisted choices, which only starting the server can prove good
        self.may_find_no_room = False  # its pod goes to a full cluster that has no queue
        # What it asked for, as far as that is known, for the history.
        self.team, self.requests = "", NOTHING
        self._spawner = spawner
        self._hub_limits = hub_limits
        self._refused = False

    @asynccontextmanager
    async def recorded(self) -> AsyncIterator[None]:
        """Record any refusal that is raised inside, by us or by a site's hook."""
        try:
            yield
        except HTTPError as error:
            if error.status_code < 500:
                self.refuse(error.outcome if isinstance(error, Refusal) else metrics.OTHER)
            raise
        except Exception:
            history.expect(self._spawner, End.FAILED)
            if not self.typed:
                raise
            self._spawner.log.exception("%s failed with an unlisted choice", self._spawner.pod_name)
            self._forget_typed()
            self.refuse(metrics.OTHER)
            names = (name.removesuffix(profile_list.UNLISTED) for name in self.typed)
            raise Refusal(users.did_not_start_with(names)) from None

    def refuse(self, outcome: str) -> None:
        self._refused = True
        metrics.REFUSALS.labels(outcome).inc()
        history.refused(self._spawner, self.team, self.requests)
        # The hub has already saved the refused options, and would replay them next time.
        self._spawner.saved_options = self._spawner.accepted_options

    def close(self) -> None:
        """Called when the hub has cleared up after this start, just before it counts a failure."""
        if self._refused:
            self._hub_limits.forgive_refusal()
        elif self._spawner.spawn_is_under_way and (self.typed or self.may_find_no_room):
            # It failed for what its user chose, such as an image in which no server ever answers.
            self._forget_typed()
            self._hub_limits.forgive_failure()

    def _forget_typed(self) -> None:
        spawner = self._spawner
        spawner.saved_options = spawner.accepted_options = {
            name: value
            for name, value in spawner.accepted_options.items()
            if (name, value) not in self.typed.items()
        }
