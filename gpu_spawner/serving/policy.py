"""The GPU policy for model servers. The commands and the webhook all ask it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.kind import Json, Kind, Meta
from gpu_spawner.formats.kserve.inference_service import (
    MESH_LABEL,
    PROGRESS_DEADLINE,
    SERVICE_LABEL,
    SERVICES,
    Component,
    Service,
)
from gpu_spawner.formats.kserve.llm_inference_service import (
    LLM_CONFIGS,
    LLM_SERVICES,
    NAME_LABEL,
    PART_OF,
    PART_OF_LABEL,
    LlmService,
)
from gpu_spawner.formats.kserve.serving_runtime import (
    CLUSTER_RUNTIMES,
    RUNTIMES,
    TEMPLATES,
    Runtime,
)
from gpu_spawner.formats.snapshot import Source, claims_of, settings_of
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue
from gpu_spawner.serving import manifests
from gpu_spawner.serving import pods as merging
from gpu_spawner.serving.capacity import CapacityCheck
from gpu_spawner.serving.gpu_limit import GpuLimit, Runtimes, meaningless
from gpu_spawner.serving.pods import Merged, Pods, of_llm_service

KINDS: tuple[Kind[Any], ...] = (
    RUNTIMES,
    CLUSTER_RUNTIMES,
    TEMPLATES,
    SERVICES,
    LLM_SERVICES,
    LLM_CONFIGS,
)


@dataclass(slots=True)
class Finding:
    title: str
    refusal: str = ""
    runtime: str = ""
    warnings: list[str] = field(default_factory=list)
    waits: bool = False  # its pods may have to wait for room or quota

    @property
    def message(self) -> str:
        return self.refusal and f"{self.title} is refused: {self.refusal}"


@dataclass(frozen=True)
class Policy:
    source: Source
    capacity: CapacityCheck | None  # None to judge the policy alone, without capacity or quota
    # Where `servingruntimes-config` counts. None for files, which are all the admin's own.
    trusted: Collection[str] | None = None

    @property
    def settings(self) -> Settings:
        return settings_of(self.source)

    @property
    def trouble(self) -> str:
        """Why ceilings cannot be checked. An older role, which omits a later kind, still works."""
        needed = (kind for kind in KINDS if not kind.optional)
        return next(filter(None, map(self.source.trouble, needed)), "")

    def runtimes(self, namespace: str) -> Runtimes:
        templates = self.source.records(TEMPLATES)
        return Runtimes(
            # In a file, an object with no namespace goes wherever it is applied.
            tuple(
                r
                for r in self.source.records(RUNTIMES)
                if not (namespace and r.namespace) or r.namespace == namespace
            ),
            tuple(self.source.records(CLUSTER_RUNTIMES)),
            tuple(
                t.runtime for t in templates if self.trusted is None or t.namespace in self.trusted
            ),
        )

    def gpu_limit_of(self, runtime: Runtime) -> GpuLimit:
        multi_node = runtime.spec.worker_spec is not None
        displaced = self.runtimes(runtime.namespace).displaced(runtime, None, multi_node)
        return self._ceiling([runtime, *displaced])

    def _ceiling(self, runtimes: Sequence[Runtime]) -> GpuLimit:
        if not self.capacity:
            return GpuLimit(runtimes, self.settings, None)
        return GpuLimit(runtimes, self.settings, self.capacity.most_gpus, self.capacity.shared)

    def _resolve(self, service: Service, component: Component) -> tuple[Runtime | None, GpuLimit]:
        """A component with no runtime of its own is held to its predictor's ceiling."""
        predictor = component if component.model else service.components[0]
        if not predictor.model:
            return None, self._ceiling([])
        runtimes, multi_node = (
            self.runtimes(service.namespace),
            predictor.spec.worker_spec is not None,
        )
        runtime = runtimes.select(predictor.model, multi_node)
        displaced = runtimes.displaced(runtime, predictor.model, multi_node)
        ceiling = self._ceiling([runtime, *displaced] if runtime else displaced)
        return runtime if component.model else None, ceiling

    def _deployed(self, service: Service) -> list[Component]:
        """Under ModelMesh a predictor has no pods of its own. But the annotation that says so is
        the tenant's, so one that asks for GPUs is judged all the same."""
        return [
            component
            for component in service.components
            if not (service.model_mesh and component.model)
            or merging.of_component(component, None, self.settings)[0].gpus(self.settings)
        ]

    def counted(self, namespace: str, pods: Pods) -> Pods:
        """With the GPUs that they claim."""
        if not (uses := pods.spec.pod_set(pods.where).device_claims):
            return pods
        return replace(pods, claimed=claims_of(self.source).need(namespace or "default", uses))

    def pods_of(self, service: Service) -> list[Pods]:
        return [
            self.counted(service.namespace, pods)
            for component in self._deployed(service)
            for pods in merging.of_component(
                component, self._resolve(service, component)[0], self.settings
            )
        ]

    def complete(self, manifest: Json) -> None:
        """Give each GPU of an InferenceService an equal request and limit."""
        settings, service = self.settings, SERVICES.from_json(manifest)
        for component in self._deployed(service):
            runtime = self._resolve(service, component)[0]
            inherits = component.is_canary or bool(
                runtime and any(pods.gpus(settings) for pods in merging.of_runtime(runtime))
            )
            manifests.complete_block(
                _at(manifest["spec"], component.path), component, inherits, settings
            )

    def carry_placement(self, old: Json, new: Json) -> None:
        """Across an edit to an InferenceService, which has been completed."""
        before, after = SERVICES.from_json(old), SERVICES.from_json(new)
        earlier = {component.path: component for component in self._deployed(before)}

        def block(
            manifest: Json, service: Service, component: Component
        ) -> tuple[Json, list[Pods]]:
            runtime = self._resolve(service, component)[0]
            pods = merging.of_component(component, runtime, self.settings)
            return _at(manifest["spec"], component.path), pods

        for component in self._deployed(after):
            if was := earlier.get(component.path):
                runtime = self._resolve(after, component)[0]
                bases = [new["spec"]["predictor"]] if component.is_canary else []
                bases += [runtime.manifest["spec"]] if runtime else []
                edit = block(old, before, was), block(new, after, component)
                manifests.carry_placement(*edit, self.settings, bases, before.ready)

    def judge_service(self, service: Service, before: Service | None = None) -> Finding:
        finding, settings = Finding(service.title), self.settings
        all_pods: list[Pods] = []
        has_deadline = True
        for component in self._deployed(service):
            runtime, ceiling = self._resolve(service, component)
            pods = merging.of_component(component, runtime, settings)
            pods = [self.counted(service.namespace, one) for one in pods]
            all_pods += pods
            self._hold_to(ceiling, pods, finding, component, runtime)
            if any(one.gpus(settings) for one in pods) and not service.has_deadline:
                inherited = runtime.spec.annotations if runtime else {}
                has_deadline &= PROGRESS_DEADLINE in inherited | component.spec.annotations
            if component.model and not runtime and any(one.gpus(settings) for one in pods):
                wanted = component.model.runtime or f"for {component.model.model_format.name}"
                finding.warnings.append(f"There is no runtime {wanted}, so it cannot run yet.")
        old = self.pods_of(before) if before else None
        self._concluded(finding, service.namespace, all_pods, old, service.knative)
        if finding.waits and service.knative and not has_deadline:
            finding.warnings.append(manifests.DEADLINE_WARNING)
        return finding

    def judge_llm(self, service: LlmService, before: LlmService | None = None) -> Finding:
        finding, merged = Finding(service.title), self._merged_llm(service)
        ceiling = replace(self._ceiling(merged.ceilings), source="a config under spec.baseRefs")
        self._hold_to(ceiling, merged.pods, finding)
        unread = self.source.trouble(LLM_CONFIGS)
        if unread:
            finding.warnings.append(f"It was judged without its configs: {unread}")
        elif merged.missing and self.settings.strict_serving:
            finding.refusal = finding.refusal or (
                f"spec.baseRefs: there is no LLMInferenceServiceConfig {merged.missing[0]}, and in "
                f"strict mode its GPUs must be judged now. Create that config first."
            )
        elif merged.missing:
            finding.warnings.append(
                f"There is no LLMInferenceServiceConfig {merged.missing[0]}, so it cannot run yet."
            )
        old = self._merged_llm(before).pods if before else None
        return self._concluded(finding, service.namespace, merged.pods, old)

    def _merged_llm(self, service: LlmService) -> Merged:
        return of_llm_service(service, self.source.records(LLM_CONFIGS), self.trusted)

    def judge_runtime(self, runtime: Runtime, before: Runtime | None = None) -> Finding:
        finding, pods = Finding(runtime.title), merging.of_runtime(runtime)
        self._hold_to(self.gpu_limit_of(runtime), pods, finding)
        # A cluster runtime has no team, and may well be installed before its nodes are.
        namespace = runtime.namespace if runtime.kind == "ServingRuntime" else None
        return self._concluded(
            finding, namespace, pods, merging.of_runtime(before) if before else None
        )

    def judge_pod(self, meta: Meta, pods: Pods) -> Finding:
        """Its ceiling comes from the runtime behind it, never from its own annotations."""
        finding = Finding("This GPU pod")
        # A tenant can add either label, so a pod with both must satisfy both.
        claims = [self._service_ceilings(meta)] if SERVICE_LABEL in meta.labels else []
        claims += [[self._mesh_ceiling(meta)]] if MESH_LABEL in meta.labels else []
        claims += [[ceiling] for ceiling in self._llm_ceilings(meta)]
        for ceilings in claims:
            objections = [self._objection(ceiling, pods) for ceiling in ceilings]
            # Nothing on a pod says reliably which component it is, so any one may vouch for it.
            if all(objections):
                finding.refusal = objections[0]
        return self._concluded(finding, meta.namespace, [pods], None) if claims else finding

    def _objection(self, ceiling: GpuLimit, pods: Pods) -> str:
        if pods.claimed.uncounted and ceiling.limits:
            return f"resourceClaims cannot be counted against the ceiling: {pods.claimed.uncounted}"
        return ceiling.objection(pods.gpus(self.settings))

    def _service_ceilings(self, pod: Meta) -> list[GpuLimit]:
        owner = pod.namespace, pod.label(SERVICE_LABEL)
        for service in self.source.records(SERVICES):
            if (service.namespace, service.name) == owner:
                return [self._resolve(service, component)[1] for component in service.components]
        return [self._ceiling([])]

    def _llm_ceilings(self, pod: Meta) -> list[GpuLimit]:
        """Only a config's own setting counts here, so strict mode stops no model that runs."""
        owner = pod.namespace, pod.label(NAME_LABEL)
        return [
            self._ceiling(ceilings)
            for service in self.source.records(LLM_SERVICES)
            if pod.label(PART_OF_LABEL) == PART_OF
            and (service.namespace, service.name) == owner
            and (ceilings := self._merged_llm(service).ceilings)
        ]

    def _mesh_ceiling(self, pod: Meta) -> GpuLimit:
        runtimes = self.runtimes(pod.namespace)
        name = pod.label("name").removeprefix(f"{pod.label(MESH_LABEL)}-")
        for runtime in (*runtimes.own, *runtimes.cluster):
            if runtime.name == name and runtime.spec.multi_model:
                return self.gpu_limit_of(runtime)
        return self._ceiling(runtimes.templates)

    def _hold_to(
        self,
        ceiling: GpuLimit,
        all_pods: list[Pods],
        finding: Finding,
        component: Component | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        for pods in all_pods:
            excess = self._objection(ceiling, pods)
            miswritten = next(merging.misplaced(pods, self.settings), "")
            mixed = merging.mixed(pods, component, runtime, self.settings)
            finding.refusal = (
                finding.refusal or miswritten or mixed or (excess and f"{pods.where}: {excess}")
            )
        for warning in filter(None, map(meaningless, ceiling.runtimes)):
            if warning not in finding.warnings and warning not in finding.refusal:
                finding.warnings.append(warning)
        finding.runtime = finding.runtime or next((r.title for r in ceiling.runtimes), "")

    def _concluded(
        self,
        finding: Finding,
        namespace: str | None,
        pods: list[Pods],
        before: list[Pods] | None,
        revisions: bool = False,
    ) -> Finding:
        settings = self.settings
        with_gpus = [one for one in pods if one.gpus(settings)]
        if with_gpus and not finding.refusal and self.capacity and namespace is not None:
            refusal, warning = self.capacity.on(namespace, with_gpus, before, settings, revisions)
            via = (
                f" It uses {finding.runtime}." if finding.runtime not in ("", finding.title) else ""
            )
            finding.refusal = refusal and refusal + via
            finding.waits = bool(warning)
            finding.warnings += filter(None, [warning])
        # An edit that adds no GPU is how a tenant gets back within the rules, so it always passes.
        if finding.refusal and before is not None and not _adds_gpus(before, pods, settings):
            finding.warnings.append(f"New pods may not start: {finding.refusal}")
            finding.refusal = ""
        return finding


def _adds_gpus(before: list[Pods], after: list[Pods], settings: Settings) -> bool:
    was = {pods.where: pods for pods in before}
    for pods in after:
        old = was.get(pods.where)
        if not (gpus := pods.gpus(settings)):
            continue
        if (
            not old
            or gpus > old.gpus(settings)
            or gpus * pods.count > old.gpus(settings) * old.count
        ):
            return True
    return False


def _at(spec: Any, path: Sequence[str | int]) -> Json:
    for step in path:
        spec = spec.setdefault(step, {}) if isinstance(spec, dict) else spec[step]
    block: Json = spec
    return block


# WAS The policy over a live cluster, with capacity and quota from the queue client.
async def watch_serving(cluster: Cluster) -> None:
    for kind in KINDS:
        cluster.watch(kind)
    await cluster.answered()


async def capacity_in(queue: Queue, namespace: str) -> CapacityCheck:
    """As of this call, by whichever back end admits that namespace's pods."""
    backend = queue.selection.for_pods(namespace)
    line, offers = await backend.line(namespace), await backend.availability(namespace)
    return CapacityCheck.offering(backend.judge_pods_on(line), line.state.snapshot, offers)


def live_policy(cluster: Cluster, capacity: CapacityCheck) -> Policy:
    """Its runtimes are always current."""
    trusted = {cluster.client.namespace, *cluster.settings.dashboard_namespaces}
    return Policy(cluster, capacity, trusted)


async def policy_for_all(queue: Queue) -> Policy:
    """One that can judge every model and runtime that the cluster has now."""
    cluster, own = queue.cluster, queue.cluster.client.namespace
    namespaces = {one.namespace for one in cluster.records(SERVICES)}
    namespaces |= {one.namespace for one in cluster.records(RUNTIMES)}
    namespaces |= {one.namespace for one in cluster.records(LLM_SERVICES)}
    checks = {namespace: await capacity_in(queue, namespace) for namespace in {own, *namespaces}}

    def judge(pods: Workload) -> Verdict:
        return checks.get(pods.namespace, checks[own]).judge(pods)

    return live_policy(cluster, replace(checks[own], judge=judge))
