"""The objects inside admitted wrappers: creating them, watching them and deleting them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.dra import Narrowing
from gpu_spawner.core.model.resources import total
from gpu_spawner.core.model.workload import Item, Phase
from gpu_spawner.core.scheduling.admission.allocations import expected_gpu_nodes, is_mixed
from gpu_spawner.core.scheduling.endings import Cause, Ending, ItemState, item_state, outgrows
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from gpu_spawner.dispatch import metrics
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.pod_templates import Part, place_gpu_pod, restrict_nodes
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper, item_kind
from gpu_spawner.formats.k8s.dra_claims import CLAIM_TEMPLATES, GpuSource, leave_user_scheduler
from gpu_spawner.formats.k8s.dra_devices import narrowed
from gpu_spawner.formats.k8s.pod import (
    ITEM_ANNOTATION,
    PODS,
    SPARE_ANNOTATION,
    TEAMS_ANNOTATION,
    UID_ANNOTATION,
    WRAPPER_LABEL,
)
from gpu_spawner.formats.kind import Json, Object, Resource, convert, without_blanks
from gpu_spawner.formats.snapshot import claims_of
from gpu_spawner.kube.cache import Cache, State
from gpu_spawner.kube.client import ApiError, is_temporary_refusal, is_transient
from gpu_spawner.kube.cluster import Cluster, ensure_claim_template
from gpu_spawner.kube.leader import NotLeader
from gpu_spawner.threads import in_thread

log = logging.getLogger(__name__)

_OVER = {"complete", "completed", "succeeded", "failed"}

_RETRY = 2


class Objects:
    """Creates, watches and deletes the objects that wrappers hold."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._client = cluster, cluster.client
        self._caches: dict[tuple[str, str], Cache[Any]] = {("v1", "Pod"): cluster.watch(PODS)}

    async def create(self, wrapper: Wrapper) -> Ending | None:
        """Create a wrapper's objects that do not exist yet. If that fails, return why."""
        if wrapper.meta.generation != wrapper.status.generation:
            return Ending(Cause.NOT_CREATED, detail="its spec changed after it was admitted.")
        workload, settings = wrapper.workload, self._cluster.settings
        gpu_nodes = []
        if is_mixed(workload, settings):
            gpu_nodes = await in_thread(expected_gpu_nodes, self._cluster.snapshot(), workload)
        sources = {p.item: GpuSource(p.claim) for p in workload.request.pod_sets if p.claim}
        try:
            for template in filter(None, (source.template for source in sources.values())):
                await ensure_claim_template(self._cluster, workload.namespace, template)
            narrower = await self._narrow_templates(wrapper)
        except ApiError as error:
            # The work itself is sound, and may yet start on a device plugin's GPUs.
            return Ending(Cause.NOT_CREATED, detail=f"the claim to its GPUs: {error.message}")
        listed = zip(workload.request.items, map(without_blanks, wrapper.objects()), strict=True)
        # A pod may need a ConfigMap or a Service that is listed after it.
        for item, manifest in sorted(listed, key=lambda pair: _is_followed(wrapper, pair[0])):
            if item.key in sources:
                for pods, _ in list(pod_templates.find(Part(manifest))):
                    sources[item.key].give(pods.fields["spec"], settings)
            claimed = (
                p.claimed for p in workload.request.pod_sets if p.claimed and p.item == item.key
            )
            for spec in pod_templates.prepare_gpu_pods(manifest, settings, total(claimed)):
                place_gpu_pod(spec, wrapper.status)
                for use in spec.get("resourceClaims") or ():
                    if name := narrower.get(use.get("resourceClaimTemplateName")):
                        use["resourceClaimTemplateName"] = name
                leave_user_scheduler(spec, settings, claims_of(self._cluster).inventory)
            restrict_nodes(manifest, wrapper.status)
            if workload.request.spare:
                pod_templates.limit_grace_period(manifest, SHUTDOWN)
            else:
                pod_templates.protect_gpu_pods(manifest, settings)
            pod_templates.steer_cpu_pods_from(manifest, gpu_nodes, settings)
            try:
                await self._create(wrapper, item, manifest)
            except ApiError as error:
                may_pass = error.transient or is_temporary_refusal(error.message)
                cause = Cause.NOT_CREATED if may_pass else Cause.REJECTED
                return Ending(cause, detail=f"{item.key}: {error.message}")
        return None

    async def _narrow_templates(self, wrapper: Wrapper) -> dict[str, str]:
        """Copy each template that is held to one kind of device, and return the new names."""
        namespace, resource = wrapper.meta.namespace, CLAIM_TEMPLATES.resource
        added: dict[str, list[Narrowing]] = {}
        for pods in wrapper.workload.request.pod_sets:
            ours = GpuSource(pods.claim).template
            for one in pods.placement.narrowed:
                added.setdefault(ours["metadata"]["name"] if ours else one.template, []).append(one)
        names = {}
        for name, narrowings in added.items():
            items = zip(wrapper.workload.request.items, wrapper.objects(), strict=True)
            own = (made for item, made in items if (item.kind, item.name) == (resource.kind, name))
            if not (found := next(own, None) or await self._client.get(resource, namespace, name)):
                raise ApiError(404, f"ResourceClaimTemplate {namespace}/{name} has gone")
            template = narrowed(without_blanks(found), narrowings)
            await ensure_claim_template(self._cluster, namespace, template)
            names[name] = template["metadata"]["name"]
        return names

    @retry(
        retry=retry_if_exception(is_transient),
        wait=wait_exponential(0.125),
        stop=stop_after_attempt(7),
        reraise=True,
    )
    async def _create(self, wrapper: Wrapper, item: Item, manifest: Json) -> None:
        resource = await self._client.discover(item.api_version, item.kind)
        if not resource.namespaced:
            raise ApiError(
                422, "it is cluster-wide, and a wrapper may create only in its namespace"
            )
        cache = await self._watch(item) if _is_followed(wrapper, item) else None
        try:
            created = await self._client.create(resource, _stamped(manifest, wrapper, item))
        except ApiError as error:
            if error.status != 409:
                raise
            created = await self._existing(resource, wrapper, item)
        if cache:
            cache.assume(created)

    async def _existing(self, resource: Resource, wrapper: Wrapper, item: Item) -> Json:
        """Return the object that has the item's name, or raise unless we created it earlier."""
        found = await self._client.get(resource, wrapper.meta.namespace, item.name)
        meta = convert(found or {}, Object).metadata
        owners = {owner.name: owner.uid for owner in meta.owner_references}
        if found and not meta.deletion_timestamp:
            if owners.get(wrapper.meta.name) == wrapper.meta.uid:
                return found
            if wrapper.meta.name not in owners:
                raise ApiError(409, "another object has that name. Rename or delete one")
        raise ApiError(503, "an earlier object of that name is still being deleted")

    async def watch(self, wrapper: Wrapper) -> None:
        for item in self.unwatched(wrapper):
            await self._watch(item)

    def unwatched(self, wrapper: Wrapper) -> list[Item]:
        items = (item for item in wrapper.workload.request.items if _is_followed(wrapper, item))
        return [item for item in items if (item.api_version, item.kind) not in self._caches]

    async def _watch(self, item: Item) -> Cache[Any]:
        key = item.api_version, item.kind
        resource = await self._client.discover(*key)
        if key not in self._caches:
            self._caches[key] = self._cluster.watch(item_kind(resource))
        return self._caches[key]

    def states(self, wrapper: Wrapper) -> dict[str, ItemState]:
        """Return the state of each item that runs something, as far as it can be seen."""
        states = {}
        for item in wrapper.workload.request.items:
            cache = self._caches.get((item.api_version, item.kind))
            if item.key in wrapper.status.finisheditems:
                states[item.key] = ItemState.SUCCEEDED
            elif cache and cache.state is State.CURRENT and _is_followed(wrapper, item):
                found = cache.records.get(f"{wrapper.meta.namespace}/{item.name}")
                states[item.key] = item_state(item, _conditions(item, found, wrapper.meta.uid))
        return states

    def rejected(self, wrapper: Wrapper, states: Mapping[str, ItemState]) -> list[Pod]:
        """Return the wrapper's pods that a kubelet rejected, if an item has failed.

        They are read at the same moment as `states`. The pass's snapshot may be from before that.
        """
        pods = self._caches["v1", "Pod"].records if ItemState.FAILED in states.values() else {}
        uid = wrapper.meta.uid
        return [p for p in pods.values() if p.rejection and p.member and p.member.uid == uid]

    def outgrown(self, wrapper: Wrapper) -> list[Item]:
        """Return the items that have been scaled or edited to more than was admitted."""
        grown = []
        for item in wrapper.workload.request.items:
            cache = self._caches.get((item.api_version, item.kind))
            if item.largest is None or not cache or cache.state is not State.CURRENT:
                continue
            found = cache.records.get(f"{wrapper.meta.namespace}/{item.name}")
            ours = found and found.wrapper_uid == wrapper.meta.uid
            if found and ours and outgrows(item, found.largest):
                grown.append(item)
        return grown

    async def scale_back(self, wrapper: Wrapper) -> Ending | None:
        """Undo the items' growth, so that the admitted pods run on. If that fails, the run ends."""
        for item in self.outgrown(wrapper):
            try:
                if await self._scale_back(wrapper, item):
                    continue
            except ApiError as error:
                if error.transient:
                    raise
                log.warning("%s cannot be scaled back: %s", item.key, error.message)
            return Ending(Cause.OUTGROWN, detail=item.key)
        return None

    async def _scale_back(self, wrapper: Wrapper, item: Item) -> bool:
        resource = await self._client.discover(item.api_version, item.kind)
        found = await self._client.get(resource, wrapper.meta.namespace, item.name)
        if not found or not (field := pod_templates.size_field(found)):
            return False
        count = sum(
            pods.count for pods in wrapper.workload.request.pod_sets if pods.item == item.key
        )
        spec = {field: count} | pod_templates.confinement(Part(without_blanks(found)))
        after = item_kind(resource).from_json(found | {"spec": found["spec"] | spec})
        if outgrows(item, after.largest):
            return False
        log.info("Scaling %s of %s back to %d.", item.key, wrapper.workload.title, count)
        patched = await self._client.patch(
            resource, wrapper.meta.namespace, item.name, {"spec": spec}
        )
        self._caches[item.api_version, item.kind].assume(patched)
        # An admission webhook may have undone the patch.
        return item not in self.outgrown(wrapper)

    async def delete(self, wrapper: Wrapper) -> None:
        """Delete what the wrapper's last run created. Finished items stay, for their logs."""
        for entry in wrapper.status.objects:
            api_version, kind, name = entry.rsplit("/", 2)
            finished = f"{kind}/{name}" in wrapper.status.finisheditems
            if finished and kind == "Pod":
                continue
            try:
                resource = await self._client.discover(api_version, kind)
                found = await self._client.get(resource, wrapper.meta.namespace, name)
            except ApiError as error:
                # What cannot even be looked up was never created.
                if error.transient:
                    raise
                continue
            meta = convert(found or {}, Object).metadata
            # `completionstatus` can call anything finished, even a Deployment that is running. Only
            # what its own controller has given up on makes no more pods.
            if finished and found and item_kind(resource).from_json(found).conditions & _OVER:
                continue
            # Either mark will do, so that removing one does not outlast a time limit.
            marks = (meta.annotation(UID_ANNOTATION), *(o.uid for o in meta.owner_references))
            if wrapper.meta.uid in marks:
                await self._client.delete(resource, meta.namespace, name, meta.uid)

    async def delete_strays(self, pods: Iterable[Pod]) -> None:
        """Delete pods that spare work has left behind, since somebody waits for their room."""
        for pod in pods:
            try:
                found = await self._client.get(PODS.resource, pod.namespace, pod.name)
                if found and PODS.from_json(found).member == pod.member:
                    uid = found["metadata"]["uid"]
                    await self._client.delete(PODS.resource, pod.namespace, pod.name, uid)
            except ApiError as error:
                log.warning("Pod %s cannot be deleted: %s", pod.key, error.advice)


def _is_followed(wrapper: Wrapper, item: Item) -> bool:
    """Return whether the item runs something, so that its state decides how the wrapper ends."""
    return item.finite or any(pods.item == item.key for pods in wrapper.workload.request.pod_sets)


def _conditions(item: Item, found: Any, uid: str) -> frozenset[str] | None:
    if item.kind != "Pod":
        return found.conditions if found and found.wrapper_uid == uid else None
    ours = found and found.member and found.member.uid == uid
    return frozenset({found.phase.lower()}) if ours and not found.terminating else None


def _stamped(manifest: Json, wrapper: Wrapper, item: Item) -> Json:
    """Return the manifest, owned by the wrapper and marked so that its pods are charged."""
    stamped: Json = without_blanks(manifest)
    annotations = {
        UID_ANNOTATION: wrapper.meta.uid,
        ITEM_ANNOTATION: item.key,
        TEAMS_ANNOTATION: wrapper.status.teams,
    }
    if wrapper.workload.request.spare:
        annotations[SPARE_ANNOTATION] = "true"
    pod_templates.mark(stamped, {WRAPPER_LABEL: wrapper.meta.name}, annotations)
    if confined := pod_templates.confinement(Part(stamped)):
        stamped["spec"] |= confined
    owner = WRAPPERS.resource.owner_reference(wrapper.meta.name, wrapper.meta.uid)
    stamped["metadata"] |= {"namespace": wrapper.meta.namespace, "ownerReferences": [owner]}
    return stamped


@dataclass(frozen=True, slots=True)
class Done:
    """The result of creating or deleting one run's objects, until the status records it."""

    run: tuple[Phase, int]
    failure: Ending | None = None


class ObjectTasks:
    """Runs the methods of `Objects` in the background, so that a slow webhook holds up nobody.

    `on_done` gets a workload's key whenever work on its objects has ended, well or badly.
    """

    def __init__(self, tasks: asyncio.TaskGroup, on_done: Callable[[str], None]) -> None:
        self.busy: dict[str, asyncio.Task[None]] = {}  # by uid
        self._admitted: dict[str, str] = {}  # the keys of those of them that may be creating pods
        self._tasks, self._on_done = tasks, on_done
        self._done: dict[str, Done] = {}

    def done(self, wrapper: Wrapper) -> Done | None:
        done = self._done.get(wrapper.meta.uid)
        return done if done and done.run == _run(wrapper) else None

    def keep_only(self, uids: Container[str]) -> None:
        self._done = {uid: done for uid, done in self._done.items() if uid in uids}

    def start(self, wrapper: Wrapper, work: Callable[[Wrapper], Awaitable[Ending | None]]) -> None:
        self.busy[uid := wrapper.meta.uid] = self._tasks.create_task(self._do(wrapper, work))
        if wrapper.workload.phase.admitted:
            self._admitted[uid] = wrapper.meta.key

    async def outlast_deleted(self, wrappers: Cache[Wrapper]) -> None:
        """Wait for pods that are being made for a wrapper which has gone. Nothing counts those."""

        def is_gone(uid: str) -> bool:
            found = wrappers.records.get(self._admitted[uid])
            return not (found and found.meta.uid == uid and found.workload.phase.admitted)

        while gone := [self.busy[uid] for uid in filter(is_gone, self._admitted)]:
            await asyncio.wait(gone)

    async def _do(
        self, wrapper: Wrapper, work: Callable[[Wrapper], Awaitable[Ending | None]]
    ) -> None:
        uid = wrapper.meta.uid
        try:
            self._done[uid] = Done(_run(wrapper), await work(wrapper))
        except ApiError as error:
            log.warning("AppWrapper %s: %s", wrapper.meta.key, error.message)
            await asyncio.sleep(_RETRY)
        except NotLeader:
            raise
        except Exception as error:
            # One wrapper that trips a bug of ours must not stop the line.
            log.exception("AppWrapper %s could not be handled", wrapper.meta.key)
            metrics.WORKLOAD_ERRORS.inc()
            failure = Ending(Cause.REJECTED, detail=f"its objects: {error!r}")
            self._done[uid] = Done(_run(wrapper), failure)
        finally:
            self.busy.pop(uid, None)
            self._admitted.pop(uid, None)
            self._on_done(wrapper.workload.key)


def _run(wrapper: Wrapper) -> tuple[Phase, int]:
    return wrapper.workload.phase, wrapper.status.requeues
