"""The GPUs that one user may ask for, and what would come of asking."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.core.messages import gpu_choice, users
from gpu_spawner.core.model.gpus import (
    ANY_GPU,
    LARGEST_USUAL_NODE,
    NVIDIA,
    GpuModel,
    GpuNeed,
    model_on,
)
from gpu_spawner.core.model.resources import CPU, MEMORY, Resources
from gpu_spawner.core.model.settings import GpuSetting, Mode, Settings, parse_count
from gpu_spawner.core.model.verdict import Outcome, OverBudget, RoomShortfall, SharedGpu, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.flavors.model_labels import ModelLabels
from gpu_spawner.core.scheduling.flavors.sources import may_claim
from gpu_spawner.core.scheduling.queries.availability import Availability
from gpu_spawner.formats.appwrapper.wrapper import GPU_MEMORY, GPU_MODEL, annotations_for
from gpu_spawner.formats.k8s.dra_claims import GpuSource, gpu_sources
from gpu_spawner.formats.k8s.pod_edits import normalize_gpus, require_nodes, tolerate
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options.names import GIB
from gpu_spawner.hub.options.teams import team_of
from gpu_spawner.hub.pod.user_pod import Terms
from gpu_spawner.hub.pod.volumes import PodVolumes, claims_in
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend, Submission


@dataclass(frozen=True, slots=True)
class Candidate:
    """One of the pods that could meet a need, since a pod can ask for only one kind of device.

    It is one model, or else a resource name alone and what its GPUs must be like.
    """

    model: GpuModel = field(default_factory=GpuModel)
    need: GpuNeed = ANY_GPU


def for_any(models: Sequence[GpuModel], from_dra: Sequence[str]) -> list[Candidate]:
    """A resource name alone will do, with no node selector.

    The exception is a resource that means a whole GPU on some nodes and part of one on others:
    each model is then tried.
    """
    divided = {m.resource for m in models if m.shared or m.slice not in m.resource}
    found = [m if m.resource in divided else GpuModel(m.resource) for m in models]
    found += map(GpuModel, from_dra)
    return list(map(Candidate, dict.fromkeys(found))) or [Candidate()]


def for_need(models: Sequence[GpuModel], need: GpuNeed, count: int) -> list[Candidate]:
    """One for each resource name under which some of these models meet the need."""
    met = [
        model for model in models_named(models, need) if GpuNeed(memory=need.memory).met_by(model)
    ]
    # Several shares of a card are not several GPUs.
    usable = [model for model in met if count == 1 or not model.shared]
    if len(need.models) == 1 or not usable:
        return list(map(Candidate, met))
    found = []
    for resource in dict.fromkeys(model.resource for model in usable):
        ids = tuple(model.id for model in usable if model.resource == resource)
        if ids == (resource,) and not need.memory:
            found.append(Candidate(GpuModel(resource)))
        else:
            listed = ids if need.models or usable != met else ()
            found.append(Candidate(GpuModel(resource), replace(need, models=listed)))
    return found


def models_named(models: Sequence[GpuModel], need: GpuNeed) -> list[GpuModel]:
    return [model for model in models if not need.models or model.id in need.models]


@dataclass(frozen=True, slots=True)
class Trial:
    """The verdict on one pod that the user might ask for."""

    workload: Workload
    verdict: Verdict
    heavy: bool  # whether it would go through the queue
    refusal: str = ""  # the sentence, if it is the hub that refuses it and not the cluster
    candidate: Candidate = field(default_factory=Candidate)
    keeps_place: bool = False  # it is refused for now, but is what already waits in line
    source: GpuSource = field(default_factory=GpuSource)  # a device plugin, or a DRA claim

    @property
    def sentence(self) -> str:
        return self.refusal or users.explain(self.verdict)


@dataclass
class GpuChoices:
    """As of the moment that they were loaded."""

    spawner: SpawnerBase
    queue: Queue
    backend: Backend
    allocations: Allocations  # once those who wait have had their turn
    available: list[Availability]
    labels: ModelLabels
    # A page asks about one choice several times: for its verdict, its wait and as an alternative.
    tried: dict[Hashable, list[Trial]] = field(default_factory=dict)

    @classmethod
    async def load(cls, spawner: SpawnerBase, queue: Queue, backend: Backend) -> Self:
        allocations = (await backend.line(spawner.namespace)).allocations
        classes = allocations.snapshot.priority_classes
        priority = next((c.value for c in classes if c.name == spawner.priority_class_name), 0)
        available = await backend.availability(spawner.namespace, priority)
        labels = await backend.model_labels(spawner.namespace)
        if kept := spawner.place_in_line:
            available = with_kept_request(available, kept.workload, queue.cluster.settings, labels)
        return cls(spawner, queue, backend, allocations, available, labels)

    @property
    def unsure(self) -> bool:
        """Whether there may be GPUs that no node shows."""
        snapshot = self.allocations.snapshot
        return bool(snapshot.capacity_unseen or snapshot.may_grow_unseen or self._from_dra)

    @property
    def _from_dra(self) -> list[str]:
        snapshot = self.allocations.snapshot
        return sorted(filter(snapshot.settings.is_gpu, snapshot.dra_resources))

    @property
    def limit(self) -> int | None:
        setting = GpuSetting.parse(self.spawner.gpu_setting)
        return setting.gpu_limit if setting.mode is Mode.LIMIT else None

    @property
    def most(self) -> int:
        """The largest count to offer. It is 0 only where there are provably no GPUs."""
        seen = max((entry.most for entry in self.available), default=0)
        possible = max(seen, LARGEST_USUAL_NODE) if self.unsure else seen
        return possible and (self.limit or possible)

    def count(self, value: object) -> int:
        """Parse the option `gpu`, and refuse a value that this hub does not allow."""
        count = parse_count(value)
        if count is None:
            most = self.limit or self.most
            allowed = f"a whole number from 0 to {most}" if most else "0, as there are no GPUs"
            raise Refusal(f'The option "gpu" must be {allowed}, not {str(value)[:40]!r}.')
        if self.limit is not None and count > self.limit:
            raise Refusal(f'The option "gpu" is {count}, but this hub allows 0 to {self.limit}.')
        return count

    def named(self, model_id: object) -> Availability | None:
        return next(iter(self._all_named(model_id)), None)

    def _all_named(self, model_id: object) -> list[Availability]:
        """The model that has this id, or else each that also goes by it."""
        wanted = str(model_id or "").strip().lower()
        by_id = {entry.model.id.lower(): entry for entry in self.available}
        ids = [wanted] if wanted in by_id else [m.id.lower() for m in self.labels.going_by(wanted)]
        return [by_id[key] for key in ids if key in by_id]

    def need(self, names: Iterable[str], gibibytes: int) -> GpuNeed:
        """Of these models, only those that are on offer count. They keep the order of the page."""
        named = {entry.model for name in names for entry in self._all_named(name)}
        return GpuNeed(tuple(m.id for m in self._models if m in named), gibibytes * GIB)

    @property
    def _models(self) -> list[GpuModel]:
        return [entry.model for entry in self.available]

    @property
    def memory_sizes(self) -> list[int]:
        """The values of `gpu_memory` that would allow some models and rule out others."""
        sizes = {round(model.memory / GIB) for model in self._models}
        meeting = {size: set(map(self.need((), size).met_by, self._models)) for size in sizes}
        return sorted(size for size in sizes if meeting[size] == {True, False})

    def needs_a_machine(self, need: GpuNeed) -> bool:
        """Whether we can see that no node has a GPU that would do."""
        snapshot = self.allocations.snapshot
        if snapshot.capacity_unseen or snapshot.outage or self._from_dra:
            return False
        return not any(entry.total and need.met_by(entry.model) for entry in self.available)

    def candidates(self, need: GpuNeed, count: int) -> list[Candidate]:
        """There are none if every GPU that would otherwise do has too little memory."""
        if not need:
            return for_any(self._models, self._from_dra)
        found = for_need(self._models, need, count)
        # A node that we cannot see may have the memory. With no GPUs at all, the verdict says so.
        leave_open = not need.models and (self.unsure or not self.available)
        return found or ([Candidate(GpuModel(NVIDIA), need)] if leave_open else [])

    def settle(self, spec: Json, candidate: Candidate, annotations: Collection[str] = ()) -> None:
        """Add what goes with a pod's GPUs. Its selector may not show which model they are."""
        settings, model = self.queue.cluster.settings, candidate.model
        normalize_gpus(spec, settings, annotations)
        if model.name:
            tolerate(spec, tolerations_for(settings, model.resource, model.name))
        if candidate.need:
            require_nodes(spec, self.labels.selector_for(candidate.need, model.resource))
        elif affinity := self.labels.affinity(model):
            require_nodes(spec, affinity)

    async def trials(self, pod: Json, terms: Terms, count: int) -> list[Trial]:
        """A trial of each pod that would meet the need, with the one to start soonest first."""
        found = self.candidates(terms.need, count) if count else [Candidate()]
        if not found:
            named = models_named(self._models, terms.need)
            refusal = gpu_choice.too_little_memory(terms.need, named)
            trial = await self._trial(pod, terms, count, Candidate())
            return [Trial(trial.workload, Verdict(Outcome.NEVER_FITS), True, refusal)]
        return sorted([await self._trial(pod, terms, count, one) for one in found], key=_rank)

    async def _trial(self, pod: Json, terms: Terms, count: int, candidate: Candidate) -> Trial:
        pod, model = deepcopy(pod), candidate.model
        if count:
            resources = pod["spec"]["containers"][0].setdefault("resources", {})
            for side in ("requests", "limits"):
                resources.setdefault(side, {})[model.resource] = count
            if model.name:
                selector = pod["spec"].setdefault("nodeSelector", {})
                selector |= self.labels.selector(model, selector)
        self.settle(pod["spec"], candidate)
        trial = await self.judge(pod, replace(terms, need=candidate.need))
        trial = replace(trial, candidate=candidate)
        if model.shared and count > 1:
            # A device plugin may allow it, but the user would get one GPU and not several.
            return replace(trial, verdict=Verdict(Outcome.NEVER_FITS, SharedGpu(model.resource)))
        return trial

    async def judge(self, pod: Json, terms: Terms) -> Trial:
        """Return the trial of whichever source of its GPUs would start it soonest.

        Where the back end will choose, the pod keeps its limit, and one verdict covers both.
        """
        snapshot = self.allocations.snapshot
        sources = gpu_sources(pod["spec"], snapshot)
        if len(sources) > 1:
            workload = self.backend.workload(self.spawner.user_pod.request(pod, terms))
            sources = [GpuSource()] if may_claim(workload, snapshot) else sources
        trials = [
            replace(await self._judge(pod, terms, source), source=source) for source in sources
        ]
        return min(trials, key=_rank)

    async def _judge(self, pod: Json, terms: Terms, source: GpuSource) -> Trial:
        cluster = self.queue.cluster
        user_pod = self.spawner.user_pod
        if source.claim or claims_in(pod):
            pod = deepcopy(dict(pod))
            pod["metadata"]["name"] = user_pod.name
        if source.claim:
            source.give(pod["spec"], cluster.settings)
        volumes = await self.join_volumes(pod)

        def as_workload() -> Workload:
            request = user_pod.request(pod, terms)
            return cluster.counted(source.with_template(self.backend.workload(request)))

        workload = as_workload()
        heavy = self.is_heavy(workload.request.demand) or user_pod.claims_gpus(pod)
        heavy |= user_pod.background
        is_queued = heavy and self.backend.queues
        if volumes and not is_queued and volumes.are_in_use():
            volumes.borrow_tolerations()
            workload = as_workload()
        verdict = await (self.backend.judge if heavy else self.backend.judge_room)(workload)
        if capped := self._over_user_cap(workload):
            return Trial(workload, Verdict(Outcome.OVER_QUOTA), heavy, capped)
        if isinstance(verdict.obstacle, OverBudget) and not user_pod.background:
            # A job can wait for the renewal, but that is days away for somebody who pressed Start.
            return Trial(workload, replace(verdict, outcome=Outcome.OVER_QUOTA), heavy)
        may_hang = not verdict.outcome.refused
        may_hang &= not user_pod.background  # a job is held back until it can have its volumes
        if volumes and may_hang and (taken := await volumes.obstacle(workload, is_queued)):
            refusal = users.home_is_taken(taken)
            return Trial(workload, Verdict(Outcome.NEVER_FITS, taken), heavy, refusal)
        kept = heavy and verdict.outcome.refused and self.spawner.place_in_line
        keeps_place = bool(kept and is_same_request(workload, terms.need, kept))
        return Trial(workload, verdict, heavy, keeps_place=keeps_place)

    async def join_volumes(self, pod: Json) -> PodVolumes | None:
        """Let the pod run beside the user's others, and return its volumes if it has any."""
        if not claims_in(pod):
            return None
        spawner, assumed = self.spawner, []
        # While its volume cannot be seen, a job's home is taken to be what the hub asks for.
        is_shared = any(mode.endswith("Many") for mode in spawner.storage_access_modes)
        if spawner.user_pod.background and spawner.storage_pvc_ensure and not is_shared:
            assumed = [spawner.pvc_name]
        volumes = await PodVolumes.load(spawner.user_pod, pod)
        volumes.join(bool(spawner.max_jobs_per_user), assumed)
        return volumes

    def _over_user_cap(self, workload: Workload) -> str:
        """Return a sentence if the user may not have these GPUs as well. A job can wait."""
        spawner, cap = self.spawner, self.spawner.max_gpus_per_user
        if not (cap and (asked := spawner.context.gpu_count(workload))):
            return ""
        servers = jobs = 0
        if not spawner.user_pod.background:
            servers = sum(other.gpus_held for other in spawner.other_active_spawners())
            jobs = spawner.context.gpus_of_jobs(spawner.user.name)
        is_over = asked + servers + jobs > cap
        return users.over_user_cap(asked, servers, jobs, cap) if is_over else ""

    def is_heavy(self, requests: Resources) -> bool:
        spawner = self.spawner
        is_large = (spawner.heavy_cpu is not None and requests[CPU] > spawner.heavy_cpu * 1000) or (
            spawner.heavy_memory is not None and requests[MEMORY] > spawner.heavy_memory
        )
        # A hub that may not use the queue goes on starting every server that has no GPU.
        has_gpus = bool(self.queue.cluster.settings.gpus(requests))
        return has_gpus or (is_large and not self.backend.refusal)


def _rank(trial: Trial) -> tuple[bool, int, int]:
    """Those that are not refused come first, then the best outcome, then the most room or time."""
    obstacle = trial.verdict.obstacle
    nearest = obstacle.available if isinstance(obstacle, RoomShortfall) else 0
    nearest = obstacle.fits if isinstance(obstacle, OverBudget) else nearest
    outcome = trial.verdict.outcome
    return outcome.refused and not trial.keeps_place, outcome.rank, -nearest


def with_kept_request(
    available: list[Availability], kept: Workload, settings: Settings, labels: ModelLabels
) -> list[Availability]:
    """Add the GPUs that `kept` waits for, in case their node or its label is missing for now."""
    found = {entry.model.id: entry for entry in available}
    for resource, count in settings.gpus(kept.request.demand).items():
        model = model_on(_selected_labels(kept), resource)
        model = labels.meant_by(model.id) or model
        any_will_do = not model.name and any(
            entry.model.resource == resource and entry.most >= count for entry in available
        )
        if not any_will_do:
            entry = found.get(model.id) or Availability(model)
            found[model.id] = replace(entry, most=max(entry.most, count))
    return list(found.values())


def is_same_request(new: Workload, need: GpuNeed, submission: Submission) -> bool:
    """Anything else is a new request, which is refused at once if it cannot run."""
    kept, asked = submission.workload, annotations_for(need)
    same_need = all(
        submission.meta.annotation(k) == asked.get(k, "") for k in (GPU_MODEL, GPU_MEMORY)
    )
    same_nodes = same_need and _selected_labels(new) == _selected_labels(kept)
    return (
        same_nodes and new.request.demand == kept.request.demand and team_of(new) == team_of(kept)
    )


def _selected_labels(workload: Workload) -> dict[str, str]:
    return {
        need.key: need.values[0]
        for pod_set in workload.request.pod_sets
        for selector in pod_set.placement.selectors
        # Several terms mean that any of several kinds of node will do.
        if len(selector.terms) == 1
        for term in selector.terms
        for need in term
        if need.operator == "In" and len(need.values) == 1
    }
