"""Everything that one user can choose from, read once for a spawn page or a start."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Self

from gpu_spawner.core.messages import running, users
from gpu_spawner.core.model.gpus import ANY_GPU, GpuNeed
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling.queries.availability import Availability
from gpu_spawner.formats.k8s.pod_edits import containers, set_gpus
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import StoredProfile, parse_whole
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import pod_preview, profile_list, resolve, scale_up, site_rules
from gpu_spawner.hub.options.gpus import GpuChoices, Trial
from gpu_spawner.hub.options.names import (
    DURATION,
    GPU,
    GPU_MEANWHILE,
    GPU_MEMORY,
    GPU_MODEL,
    PROFILE,
    TEAM,
    names_in,
)
from gpu_spawner.hub.options.resolve import OptionResolver, ResolvedOptions
from gpu_spawner.hub.options.stored_profile import CORRUPT, ProfileStore, unread
from gpu_spawner.hub.options.teams import pick_team, team_of, teams_of
from gpu_spawner.hub.pod.user_pod import Terms
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend, Capability

# The reasons to wait for which a user is offered to work without GPUs.
LONG_WAITS = (Outcome.WAITS_FOR_CAPACITY, Outcome.WAITS_FOR_QUOTA, Outcome.NEEDS_SCALE_UP)


@dataclass
class Choices:
    spawner: SpawnerBase
    queue: Queue
    backend: Backend
    store: ProfileStore
    stored: StoredProfile
    profiles: list[Json]
    teams: list[str]
    chooses_gpus: bool
    gpus: GpuChoices
    spare: bool = False  # whether it is for a spare job
    _pod_previews: dict[str, Json] = field(default_factory=dict)

    @classmethod
    async def load(cls, spawner: SpawnerBase, patient: bool = False) -> Self:
        """A page does without the stored profile while the API server hangs. A start is patient."""
        queue = await spawner.context.connect()
        client = queue.cluster.client.with_patience(patient)
        # Stored profiles live in the hub's namespace. The client's is the last resort, because it
        # may be the queue's namespace, which several hubs share.
        hub_namespace = (
            spawner.config.KubeSpawner.get("namespace") or pod_namespace() or client.namespace
        )
        namespace = hub_namespace if spawner.enable_user_namespaces else spawner.namespace
        store = ProfileStore(client, namespace, spawner.user.name, spawner.name, spawner.log)
        stored, profiles = await store.load(), await spawner.profiles()
        backend = await queue.selection.choose(spawner.namespace)
        # A kept place stays its team's, even if the tree lacks that team just now.
        kept = spawner.place_in_line
        known = backend.teams(spawner.namespace) | ({team_of(kept.workload)} if kept else set())
        teams = await teams_of(spawner, known)
        chooses_gpus = site_rules.user_chooses_gpus(
            spawner, profiles, queue.cluster.settings, afresh=True
        )
        gpus = await GpuChoices.load(spawner, queue, backend)
        return cls(spawner, queue, backend, store, stored, profiles, teams, chooses_gpus, gpus)

    async def look_again(self) -> None:
        """Count the GPUs again, since this object may be kept while a spawn page is open."""
        self.gpus = await GpuChoices.load(self.spawner, self.queue, self.backend)

    async def resolve(self, asked: Json, replayed: Json) -> ResolvedOptions:
        resolver = OptionResolver(self.gpus, self.profiles, self.stored, self.chooses_gpus)
        resolved = resolver.resolve(asked, replayed)
        if self.has_teams(resolved.options):
            resolved.options[TEAM] = pick_team(self.teams, asked.get(TEAM), replayed.get(TEAM))
            if not resolved.options[TEAM]:
                del resolved.options[TEAM]
        if self.owns(DURATION, resolved.options):
            limit = self.time_limit(resolved.options)
            resolve.resolve_duration(
                resolved, asked, self.stored.duration, limit, self.backend.queues
            )
        if self.store.corrupt:
            resolved.notices.append(CORRUPT)
        if self.chosen_gpus(resolved.options)[0]:
            relied_on = (key for key in self.stored.unread if key not in resolved.to_store)
            resolved.notices += map(unread, relied_on)
        if asked.get(GPU) is None and not (asked.get(GPU_MODEL) or asked.get(GPU_MEMORY)):
            await self._weigh_remembered_gpus(resolved)
        return resolved

    async def _weigh_remembered_gpus(self, resolved: ResolvedOptions) -> None:
        count, need = self.chosen_gpus(resolved.options)
        if not (count and self.gpus.needs_a_machine(need)):
            return
        trial = await self.trial(resolved.options)
        kind = scale_up.kind_of(self.gpus.allocations.snapshot, trial.workload)
        resolved.scale_up = scale_up.ScaleUpAttempt(kind, self.spawner.context.failed_scale_ups)
        if resolved.scale_up.failed_lately:
            resolved.options[GPU] = 0
            resolved.notices.append(users.no_machine_lately(count))

    def has_teams(self, options: Json) -> bool:
        """Whether the option `team` is ours, and not one that the site already had."""
        any_teams = self.teams or self.backend.teams(self.spawner.namespace)
        return bool(any_teams) and self.owns(TEAM, options)

    def owns(self, name: str, options: Json) -> bool:
        """Whether neither the site's form nor the chosen profile has an option of this name."""
        sites = profile_list.options_of(self.profile(options))
        return site_rules.owns_options(self.spawner) and name not in sites

    def profile(self, options: Json) -> Json | None:
        return profile_list.selected(self.profiles, options.get(PROFILE))

    def team(self, options: Json) -> str:
        return pick_team(self.teams, None, options.get(TEAM))

    def time_limit(self, options: Json) -> int | None:
        """The limit of which the user may ask for less, if there is one."""
        ours = self.backend.queues and self.owns(DURATION, options)
        return self.queue.cluster.settings.time_limit_for(self.team(options)) if ours else None

    def chosen_gpus(self, options: Json) -> tuple[int, GpuNeed]:
        """The GPU count and need in our options. GPUs that a profile sets are not included."""
        if not self.chooses_gpus or GPU in profile_list.options_of(self.profile(options)):
            return 0, ANY_GPU
        need = self.gpus.need(names_in(options.get(GPU_MODEL)), self._number(GPU_MEMORY, options))
        return self.gpus.count(options.get(GPU) or 0), need

    def models_away(self, options: Json) -> list[str]:
        """The models in these options that are no longer on offer."""
        return [name for name in names_in(options.get(GPU_MODEL)) if not self.gpus.named(name)]

    def terms(self, options: Json) -> Terms:
        _, need = self.chosen_gpus(options)
        return Terms(self.team(options), need, self._number(DURATION, options), self.spare)

    def _number(self, name: str, options: Json) -> int:
        return (self.owns(name, options) and parse_whole(options.get(name))) or 0

    async def trial(self, options: Json) -> Trial:
        """Judge the pod that these options would lead to."""
        return (await self.trials(options))[0]

    async def trials(self, options: Json) -> list[Trial]:
        """Judge each pod that they could lead to. The first is the one that Start would submit."""
        key, pod = self.base_pod(options)
        gpus, terms, (count, _) = self.gpus, self.terms(options), self.chosen_gpus(options)
        if (asked := (key, terms, count)) not in gpus.tried:
            gpus.tried[asked] = await gpus.trials(pod, terms, count)
        return gpus.tried[asked]

    def base_pod(self, options: Json) -> tuple[str, Json]:
        """The pod without the GPUs of our own options, after a key that tells it from others."""
        overrides = list(profile_list.overrides_for(self.profile(options), options))
        if (key := repr(overrides)) not in self._pod_previews:
            overrides = [*pod_preview.group_overrides(self.spawner), *overrides]
            self._pod_previews[key] = pod_preview.preview_pod(self.spawner, overrides, afresh=True)
        return key, self._pod_previews[key]

    def with_model(self, options: Json, count: int, entry: Availability) -> Json:
        """The change to these options that asks for this model, even if it has less memory."""
        _, need = self.chosen_gpus(options)
        suffices = GpuNeed(memory=need.memory).met_by(entry.model)
        return {GPU: count, GPU_MODEL: entry.model.id} | ({} if suffices else {GPU_MEMORY: ""})

    def models_instead(self, options: Json, count: int, free: int = 0) -> list[Json]:
        """A change for each model of which this many are free. Those with the memory come first."""
        available = (
            one for one in self.gpus.available if 0 < count <= one.most and one.free >= free
        )
        changes = (self.with_model(options, count, entry) for entry in available)
        return sorted(changes, key=lambda change: GPU_MEMORY in change)

    def alternatives(self, options: Json) -> Iterator[Json]:
        """Changes to these options that might start sooner, those that give up least first."""
        count, _ = self.chosen_gpus(options)
        for fewer in range(min(count, self.gpus.most), 0, -1):
            yield from self.models_instead(options, fewer, free=fewer)
            if fewer == count:
                yield from ({TEAM: team} for team in self.teams if team != self.team(options))
        if not count:
            yield from ({TEAM: team} for team in self.teams if team != self.team(options))
        profile = self.profile(options)
        for name, option in profile_list.options_of(profile).items():
            yield from ({name: str(key)} for key in option.get("choices", {}))
        yield from ({PROFILE: other["slug"]} for other in self.profiles if other is not profile)
        if count:
            yield {GPU: 0}

    def pop_gpu_meanwhile(self, asked: Json, options: Json) -> bool:
        """Take the option `gpu_meanwhile` out of `options`, since it is for one start alone."""
        if not self.owns(GPU_MEANWHILE, options):
            return False
        options.pop(GPU_MEANWHILE, None)
        value = str(asked.get(GPU_MEANWHILE) or False).strip().lower()
        if value not in ("true", "1", "false", "0"):
            raise Refusal(running.BAD_MEANWHILE_OPTION)
        return value in ("true", "1")

    def without_gpus(self, pod: Json) -> Json:
        pod = deepcopy(dict(pod))
        for container in containers(pod["spec"]):
            set_gpus(container, {}, self.queue.cluster.settings)
        return pod

    async def trial_without_gpus(self, pod: Json, options: Json) -> Trial | None:
        """Judge a pod from `without_gpus`. Returns None if its user cannot work in it and wait.

        A server that is heavy even without its GPUs would have to queue for that too.
        """
        if not (self.spawner.turn_timeout and self.backend.can(Capability.HELD_OFFERS)):
            return None
        found = await self.gpus.judge(pod, Terms(self.team(options)))
        return None if found.heavy or found.verdict.outcome.refused else found
