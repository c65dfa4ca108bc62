"""Everything that one user can choose from, read once for a spawn page or a start."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self

from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import StoredProfile
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.options import pod_preview as sketch
from gpu_spawner.hub.options import profile_list as site
from gpu_spawner.hub.options.gpu_choices import Catalogue, Trial
from gpu_spawner.hub.options.resolve import GPU, GPU_MODEL, PROFILE, TEAM, Choice, Chooser
from gpu_spawner.hub.options.stored_profile import CORRUPT, ProfileStore
from gpu_spawner.hub.options.teams import pick_team, teams_of
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner


@dataclass
class Menu:
    spawner: "GPUSpawner"
    queue: Queue
    backend: Backend
    store: ProfileStore
    stored: StoredProfile
    profiles: list[Json]
    teams: list[str]
    chooses_gpus: bool
    _sketches: dict[str, Json] = field(default_factory=dict)

    @classmethod
    async def open(cls, spawner: "GPUSpawner") -> Self:
        queue = await shared_queue()
        client = queue.cluster.client
        # The client's own namespace may be the queue's, which several hubs share.
        hubs = spawner.config.KubeSpawner.get("namespace") or pod_namespace() or client.namespace
        namespace = hubs if spawner.enable_user_namespaces else spawner.namespace
        store = ProfileStore(client, namespace, spawner.user.name, spawner.name, spawner.log)
        stored, profiles = await store.load(), await spawner.profiles()
        backend = await queue.selection.choose(spawner.namespace)
        teams = await teams_of(spawner, backend.teams(spawner.namespace))
        chooses_gpus = site.user_chooses_gpus(spawner, profiles, queue.cluster.settings)
        return cls(spawner, queue, backend, store, stored, profiles, teams, chooses_gpus)

    def catalogue(self) -> Catalogue:
        return Catalogue(self.spawner, self.queue, self.backend)

    def choose(self, asked: Json, replayed: Json) -> Choice:
        chooser = Chooser(self.catalogue(), self.profiles, self.stored, self.chooses_gpus)
        choice = chooser.choose(asked, replayed)
        if self.has_teams(choice.options):
            choice.options[TEAM] = pick_team(self.teams, asked.get(TEAM), replayed.get(TEAM))
            if not choice.options[TEAM]:
                del choice.options[TEAM]
        if self.store.corrupt:
            choice.notices.append(CORRUPT)
        return choice

    @cached_property
    def remembered(self) -> Choice:
        """What the page starts out with."""
        return self.choose({}, self.spawner.accepted_options)

    def has_teams(self, options: Json) -> bool:
        """Whether the option `team` is ours, and not one that the site already had."""
        any_teams = self.teams or self.backend.teams(self.spawner.namespace)
        ours = bool(any_teams) and site.owns_options(self.spawner)
        return ours and TEAM not in site.options_of(self.profile(options))

    def profile(self, options: Json) -> Json | None:
        return site.selected(self.profiles, options.get(PROFILE))

    def team(self, options: Json) -> str:
        return pick_team(self.teams, None, options.get(TEAM))

    def gpus(self, options: Json) -> tuple[int, str]:
        """The count and the model that come from our own choice, rather than from a profile."""
        if not self.chooses_gpus or GPU in site.options_of(self.profile(options)):
            return 0, ""
        return self.catalogue().count(options.get(GPU) or 0), str(options.get(GPU_MODEL, ""))

    def trial(self, catalogue: Catalogue, options: Json) -> Trial:
        overrides = list(site.overrides_for(self.profile(options), options))
        if (key := repr(overrides)) not in self._sketches:
            overrides = [*sketch.group_overrides(self.spawner), *overrides]
            self._sketches[key] = sketch.sketch(self.spawner, overrides)
        return catalogue.best(self._sketches[key], self.team(options), *self.gpus(options))

    def alternatives(self, catalogue: Catalogue, options: Json) -> Iterator[Json]:
        """Changes to these options, the least of a sacrifice first."""
        count, _ = self.gpus(options)
        for fewer in range(min(count, catalogue.most), 0, -1):
            for offer in catalogue.offers:
                if offer.free >= fewer <= offer.most:
                    yield {GPU: fewer, GPU_MODEL: offer.model.id}
            if fewer == count:
                yield from ({TEAM: team} for team in self.teams if team != self.team(options))
        if not count:
            yield from ({TEAM: team} for team in self.teams if team != self.team(options))
        profile = self.profile(options)
        for name, option in site.options_of(profile).items():
            yield from ({name: str(key)} for key in option.get("choices", {}))
        yield from ({PROFILE: other["slug"]} for other in self.profiles if other is not profile)
        if count:
            yield {GPU: 0}
