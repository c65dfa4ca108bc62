"""The GPUs that one user may ask for, and what would come of asking."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Self

from gpu_spawner.core.fit.devices import tolerations_for
from gpu_spawner.core.messages import users
from gpu_spawner.core.model.gpu_model import NVIDIA, GpuModel
from gpu_spawner.core.model.gpu_setting import LARGEST_USUAL_NODE, GpuSetting, Mode, parse_count
from gpu_spawner.core.model.resources import CPU, MEMORY, Resources
from gpu_spawner.core.model.verdict import Outcome, RoomShortfall, SharedGpu, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.allocations import Allocations
from gpu_spawner.core.scheduling.model_labels import ModelLabels
from gpu_spawner.core.scheduling.offers import Offer
from gpu_spawner.formats.k8s.gpu_claim import Way, ways_to_give
from gpu_spawner.formats.k8s.gpu_pod import avoid_labels, settle_gpus, tolerate
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import kept_place
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend


@dataclass(frozen=True, slots=True)
class Trial:
    """The verdict on one pod that the user might ask for."""

    model: GpuModel
    workload: Workload
    verdict: Verdict
    heavy: bool  # whether it would go through the queue
    capped: str = ""  # the sentence that refuses it, if it exceeds `max_gpus_per_user`
    keeps_place: bool = False  # it is refused for now, but is what already waits in line
    way: Way = field(default_factory=Way)  # in which the pod would get its GPUs

    @property
    def sentence(self) -> str:
        return self.capped or users.explain(self.verdict)


@dataclass
class GpuChoices:
    """As of the moment that they were loaded."""

    spawner: SpawnerBase
    queue: Queue
    backend: Backend
    allocations: Allocations  # once those who wait have had their turn
    offers: list[Offer]
    labels: ModelLabels

    @classmethod
    async def load(cls, spawner: SpawnerBase, queue: Queue, backend: Backend) -> Self:
        allocations = (await backend.line(spawner.namespace)).allocations
        classes = allocations.snapshot.priority_classes
        priority = next((c.value for c in classes if c.name == spawner.priority_class_name), 0)
        offers = await backend.offers(spawner.namespace, priority)
        labels = await backend.model_labels(spawner.namespace)
        if kept := wrappers.waiting(spawner, queue):
            offers = kept_place.still_offered(offers, kept.workload, queue.cluster.settings, labels)
        return cls(spawner, queue, backend, allocations, offers, labels)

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
    def ceiling(self) -> int | None:
        setting = GpuSetting.parse(self.spawner.gpu_setting)
        return setting.ceiling if setting.mode is Mode.CEILING else None

    @property
    def most(self) -> int:
        """The largest count to offer. It is 0 only where there are provably no GPUs."""
        seen = max((offer.most for offer in self.offers), default=0)
        possible = max(seen, LARGEST_USUAL_NODE) if self.unsure else seen
        return possible and (self.ceiling or possible)

    def count(self, value: object) -> int:
        """Parse the option `gpu`, and refuse a value that this hub does not allow."""
        count = parse_count(value)
        if count is None:
            most = self.ceiling or self.most
            allowed = f"a whole number from 0 to {most}" if most else "0, as there are no GPUs"
            raise Refusal(f'The option "gpu" must be {allowed}, not {str(value)[:40]!r}.')
        if self.ceiling is not None and count > self.ceiling:
            raise Refusal(f'The option "gpu" is {count}, but this hub allows 0 to {self.ceiling}.')
        return count

    def offer(self, model_id: object) -> Offer | None:
        if not model_id:
            return None
        wanted = str(model_id).strip().lower()
        by_id = {offer.model.id.lower(): offer for offer in self.offers}
        meant = self.labels.meant_by(wanted)
        return by_id.get(wanted) or (by_id.get(meant.id.lower()) if meant else None)

    def needs_a_machine(self, model_id: str) -> bool:
        """Whether we can see that no node has this model or, if none is named, any GPU."""
        snapshot, named = self.allocations.snapshot, self.offer(model_id)
        if snapshot.capacity_unseen or snapshot.outage or self._from_dra:
            return False
        return not any(offer.total for offer in ([named] if named else self.offers))

    def settle(self, spec: Json, model: GpuModel, annotations: Collection[str] = ()) -> None:
        """Add what goes with a pod's GPUs. Its selector may not show which model they are."""
        settings = self.queue.cluster.settings
        settle_gpus(spec, settings, annotations)
        if model.name:
            tolerate(spec, tolerations_for(settings, model.resource, model.name))
        avoid_labels(spec, self.labels.avoided(model))

    async def best(self, pod: Json, team: str, count: int, model_id: str = "") -> Trial:
        """The trial of this model, or of whichever would start soonest."""
        if not count:
            return await self.trial(pod, team, 0, GpuModel())
        named = self.offer(model_id)
        models = [named.model] if named else self._any_model()
        trials = [await self.trial(pod, team, count, model) for model in models]
        return min(trials, key=_rank)

    def _any_model(self) -> list[GpuModel]:
        """The candidates to try when the user named no model.

        A resource name alone will do, with no node selector. The exception is a resource that
        means a whole GPU on some nodes and part of one on others: each model is then tried.
        """
        models = [offer.model for offer in self.offers]
        divided = {m.resource for m in models if m.shared or (m.slice and m.resource == NVIDIA)}
        found = [m if m.resource in divided else GpuModel(m.resource) for m in models]
        found += map(GpuModel, self._from_dra)
        return list(dict.fromkeys(found)) or [GpuModel(NVIDIA)]

    async def trial(self, pod: Json, team: str, count: int, model: GpuModel) -> Trial:
        pod = deepcopy(pod)
        if count:
            resources = pod["spec"]["containers"][0].setdefault("resources", {})
            for side in ("requests", "limits"):
                resources.setdefault(side, {})[model.resource] = count
            if model.name:
                selector = pod["spec"].setdefault("nodeSelector", {})
                selector |= self.labels.selector(model, selector)
        self.settle(pod["spec"], model)
        trial = replace(await self.judge(pod, team), model=model)
        if model.shared and count > 1:
            # A device plugin may allow it, but the user would get one GPU and not several.
            return replace(trial, verdict=Verdict(Outcome.NEVER_FITS, SharedGpu(model.resource)))
        return trial

    async def judge(self, pod: Json, team: str) -> Trial:
        """The trial of whichever way of giving it its GPUs would start it soonest."""
        inventory = self.allocations.snapshot.claims.inventory
        ways = ways_to_give(pod["spec"], self.queue.cluster.settings, inventory)
        trials = [replace(await self._judge(pod, team, way), way=way) for way in ways]
        return min(trials, key=_rank)

    async def _judge(self, pod: Json, team: str, way: Way) -> Trial:
        cluster, pod = self.queue.cluster, deepcopy(dict(pod))
        way.give(pod["spec"], cluster.settings)
        request = wrappers.request(self.spawner, pod, team, cluster)
        workload = cluster.counted(way.foreseen(self.backend.workload(request)))
        heavy = self.is_heavy(workload.demand) or wrappers.claims_gpus(pod, self.spawner, cluster)
        verdict = await (self.backend.judge if heavy else self.backend.judge_room)(workload)
        asked, cap = self._gpus(workload), self.spawner.max_gpus_per_user
        if cap and asked and asked + (held := self._held_by_other_servers()) > cap:
            capped = users.over_user_cap(asked, held, cap)
            return Trial(GpuModel(), workload, Verdict(Outcome.OVER_QUOTA), heavy, capped)
        kept = heavy and verdict.outcome.refused and wrappers.waiting(self.spawner, self.queue)
        keeps_place = bool(kept and kept_place.is_same_request(workload, kept.workload))
        return Trial(GpuModel(), workload, verdict, heavy, keeps_place=keeps_place)

    def _gpus(self, workload: Workload) -> int:
        return self.queue.cluster.settings.gpu_count(workload.demand)

    def _held_by_other_servers(self) -> int:
        """The GPUs of this user's other servers.

        A start counts once it has passed its check, even before it has a wrapper. Otherwise two
        starts at once could both slip under the cap.
        """
        held = 0
        for other in self.spawner.other_active_spawners():
            ticket = wrappers.find(other, self.queue)
            submitted = ticket.workload if ticket else None
            workload = other.launch.workload if other.launch else submitted
            held += self._gpus(self.queue.cluster.counted(workload)) if workload else 0
        return held

    def is_heavy(self, requests: Resources) -> bool:
        spawner = self.spawner
        return bool(
            self.queue.cluster.settings.gpus(requests)
            or (spawner.heavy_cpu is not None and requests[CPU] > spawner.heavy_cpu * 1000)
            or (spawner.heavy_memory is not None and requests[MEMORY] > spawner.heavy_memory)
        )


def _rank(trial: Trial) -> tuple[bool, int, int]:
    """Those that are not refused come first, then the best outcome, then the most room."""
    obstacle = trial.verdict.obstacle
    nearest = obstacle.available if isinstance(obstacle, RoomShortfall) else 0
    outcome = trial.verdict.outcome
    return outcome.refused and not trial.keeps_place, outcome.rank, -nearest
