"""Whether a runtime, a model or a model's pod is allowed. The commands and the webhook ask it.

Each is judged in the same three steps: work out the pods that would run, hold them to their GPU
limit, and then ask capacity and quota.
"""

from collections.abc import Collection, Iterator, Sequence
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
from gpu_spawner.serving.capacity import CapacityCheck, capacity_in
from gpu_spawner.serving.gpu_limit import GpuLimit, Runtimes, meaningless
from gpu_spawner.serving.pods import (
    MergedLlm,
    Pods,
    Resolved,
    of_component,
    of_llm_service,
    of_runtime,
)

KINDS: tuple[Kind[Any], ...] = (
    RUNTIMES,
    CLUSTER_RUNTIMES,
    TEMPLATES,
    SERVICES,
    LLM_SERVICES,
    LLM_CONFIGS,
)
_DEADLINE_WARNING = (
    "Knative fails a revision whose pods wait longer than its progress deadline, which is "
    f'10 minutes by default. To wait longer, add the annotation {PROGRESS_DEADLINE}: "24h".'
)


@dataclass(slots=True)
class Finding:
    """What the policy says of one object. It is allowed if `refusal` is empty."""

    title: str
    refusal: str = ""
    runtime: str = ""  # the title of the first runtime that limits it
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
        """Why limits cannot be checked. An older role, which omits a later kind, still works."""
        needed = (kind for kind in KINDS if not kind.optional)
        return next(filter(None, map(self.source.trouble, needed)), "")

    def judge_runtime(self, runtime: Runtime, before: Runtime | None = None) -> Finding:
        finding, pods = Finding(runtime.title), of_runtime(runtime)
        self._hold_to(self.gpu_limit_of(runtime), pods, finding)
        # A cluster runtime has no team, and may well be installed before its nodes are.
        namespace = runtime.namespace if runtime.kind == "ServingRuntime" else None
        return self._conclude(finding, namespace, pods, of_runtime(before) if before else None)

    def judge_service(self, service: Service, before: Service | None = None) -> Finding:
        finding, has_deadline = Finding(service.title), True
        all_pods: list[Pods] = []
        for one in self.resolve(service):
            component, runtime = one.component, one.runtime
            pods = [self.with_claims(service.namespace, each) for each in one.pods]
            all_pods += pods
            self._hold_to(self._limit_of_component(service, component), pods, finding, one)
            if any(each.gpus(self.settings) for each in pods):
                inherited = runtime.spec.annotations if runtime else {}
                has_deadline &= PROGRESS_DEADLINE in inherited | component.spec.annotations
                if component.model and not runtime:
                    wanted = component.model.runtime or f"for {component.model.model_format.name}"
                    finding.warnings.append(f"There is no runtime {wanted}, so it cannot run yet.")
        old = self.pods_of(before) if before else None
        self._conclude(finding, service.namespace, all_pods, old, service.knative)
        if finding.waits and service.knative and not (has_deadline or service.has_deadline):
            finding.warnings.append(_DEADLINE_WARNING)
        return finding

    def judge_llm(self, service: LlmService, before: LlmService | None = None) -> Finding:
        finding, merged = Finding(service.title), self._merged_llm(service)
        limit = replace(self._limit(merged.configs), source="a config under spec.baseRefs")
        pods = self._llm_pods(service, merged)
        self._hold_to(limit, pods, finding)
        if unread := self.source.trouble(LLM_CONFIGS):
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
        old = self._llm_pods(before, self._merged_llm(before)) if before else None
        return self._conclude(finding, service.namespace, pods, old)

    def judge_pod(self, meta: Meta, pods: Pods) -> Finding:
        """Judge a new pod by the runtime behind it, and never by its own annotations."""
        finding, owners = Finding("This GPU pod"), list(self._limits_by_owner(meta))
        # A tenant can add any owner's label, so a pod with several must satisfy each.
        for limits in owners:
            objections = [self._objection(limit, pods) for limit in limits]
            # Nothing on a pod says reliably which component it is, so any one may vouch for it.
            if all(objections):
                finding.refusal = objections[0]
        return self._conclude(finding, meta.namespace, [pods], None) if owners else finding

    def _hold_to(
        self, limit: GpuLimit, all_pods: list[Pods], finding: Finding, of: Resolved | None = None
    ) -> None:
        """Add to the finding the first fault in how these pods ask for GPUs, or in how many."""
        for pods in all_pods:
            excess = self._objection(limit, pods)
            miswritten = _misplaced(pods, self.settings) or _mixed(pods, of, self.settings)
            if fault := miswritten or excess:
                finding.refusal = finding.refusal or f"{pods.where}: {fault}"
        for warning in filter(None, map(meaningless, limit.runtimes)):
            if warning not in finding.warnings and warning not in finding.refusal:
                finding.warnings.append(warning)
        finding.runtime = finding.runtime or next((r.title for r in limit.runtimes), "")

    def _objection(self, limit: GpuLimit, pods: Pods) -> str:
        if pods.claimed.uncounted and limit.applies:
            why = pods.claimed.uncounted
            return f"resourceClaims cannot be counted against the GPU limit: {why}"
        return limit.objection(pods.gpus(self.settings))

    def _conclude(
        self,
        finding: Finding,
        namespace: str | None,
        pods: list[Pods],
        before: list[Pods] | None,
        knative: bool = False,
    ) -> Finding:
        """Add what capacity and quota say, and let an edit through if it adds no GPU."""
        settings = self.settings
        with_gpus = [one for one in pods if one.gpus(settings)]
        if with_gpus and not finding.refusal and self.capacity and namespace is not None:
            refusal, warning = self.capacity.review(namespace, with_gpus, before, settings, knative)
            if refusal and finding.runtime not in ("", finding.title):
                refusal += f" It uses {finding.runtime}."
            finding.refusal, finding.waits = refusal, bool(warning)
            finding.warnings += filter(None, [warning])
        # An edit that adds no GPU is how a tenant gets back within the rules, so it always passes.
        if finding.refusal and before is not None and not _adds_gpus(before, pods, settings):
            finding.warnings.append(f"New pods may not start: {finding.refusal}")
            finding.refusal = ""
        return finding

    def resolve(self, service: Service) -> list[Resolved]:
        """Return the components that have pods of their own, each with its runtime and pods."""
        found, settings = [], self.settings
        for component in service.components:
            # Under ModelMesh a predictor has no pods of its own. But the annotation that says so is
            # the tenant's, so one that asks for GPUs is judged all the same.
            meshed = service.model_mesh and component.model
            if meshed and not of_component(component, None, settings)[0].gpus(settings):
                continue
            runtime = self.runtimes(service.namespace).select(component)
            found.append(Resolved(component, runtime, of_component(component, runtime, settings)))
        return found

    def pods_of(self, service: Service) -> list[Pods]:
        all_pods = (pods for one in self.resolve(service) for pods in one.pods)
        return [self.with_claims(service.namespace, pods) for pods in all_pods]

    def with_claims(self, namespace: str, pods: Pods) -> Pods:
        """Return these pods with the GPUs of their DRA claims counted in."""
        if not (uses := pods.spec.pod_set(pods.where).device_claims + pods.added_claims):
            return pods
        return replace(pods, claimed=claims_of(self.source).need(namespace or "default", uses))

    def complete(self, manifest: Json) -> None:
        """Give each GPU of an InferenceService an equal request and limit."""
        resolved = self.resolve(SERVICES.from_json(manifest))
        manifests.complete_service(manifest["spec"], resolved, self.settings)

    def _merged_llm(self, service: LlmService) -> MergedLlm:
        return of_llm_service(service, self.source.records(LLM_CONFIGS), self.trusted)

    def _llm_pods(self, service: LlmService, merged: MergedLlm) -> list[Pods]:
        return [self.with_claims(service.namespace, pods) for pods in merged.pods]

    def runtimes(self, namespace: str) -> Runtimes:
        records, trusted = self.source.records, self.trusted
        return Runtimes(
            # In a file, an object with no namespace goes wherever it is applied.
            [r for r in records(RUNTIMES) if not namespace or r.namespace in ("", namespace)],
            list(records(CLUSTER_RUNTIMES)),
            [t.runtime for t in records(TEMPLATES) if trusted is None or t.namespace in trusted],
        )

    def gpu_limit_of(self, runtime: Runtime) -> GpuLimit:
        multi_node = runtime.spec.worker_spec is not None
        displaced = self.runtimes(runtime.namespace).displaced(runtime, None, multi_node)
        return self._limit([runtime, *displaced])

    def _limit_of_component(self, service: Service, component: Component) -> GpuLimit:
        """Return a component's limit. One with no runtime of its own has its predictor's."""
        predictor = component if component.model else service.components[0]
        if not predictor.model:
            return self._limit([])
        runtimes = self.runtimes(service.namespace)
        runtime, multi_node = runtimes.select(predictor), predictor.spec.worker_spec is not None
        displaced = runtimes.displaced(runtime, predictor.model, multi_node)
        return self._limit([runtime, *displaced] if runtime else displaced)

    def _limits_by_owner(self, pod: Meta) -> Iterator[list[GpuLimit]]:
        """Yield, for each owner that a pod's labels name, the limits of that owner's components."""
        if SERVICE_LABEL in pod.labels:
            owner = pod.namespace, pod.label(SERVICE_LABEL)
            services = (s for s in self.source.records(SERVICES) if (s.namespace, s.name) == owner)
            if service := next(services, None):
                yield [self._limit_of_component(service, one) for one in service.components]
            else:
                yield [self._limit([])]
        if MESH_LABEL in pod.labels:
            runtimes = self.runtimes(pod.namespace)
            name = pod.label("name").removeprefix(f"{pod.label(MESH_LABEL)}-")
            named = (r for r in (*runtimes.own, *runtimes.cluster) if r.name == name)
            mesh = next((runtime for runtime in named if runtime.spec.multi_model), None)
            yield [self.gpu_limit_of(mesh) if mesh else self._limit(runtimes.templates)]
        if pod.label(PART_OF_LABEL) == PART_OF:
            for llm in self.source.records(LLM_SERVICES):
                is_owner = (llm.namespace, llm.name) == (pod.namespace, pod.label(NAME_LABEL))
                # Only a config's own setting counts here, so strict mode stops no model that runs.
                if is_owner and (configs := self._merged_llm(llm).configs):
                    yield [self._limit(configs)]

    def _limit(self, runtimes: Sequence[Runtime]) -> GpuLimit:
        if not self.capacity:
            return GpuLimit(runtimes, self.settings, None)
        return GpuLimit(runtimes, self.settings, self.capacity.most_gpus, self.capacity.shared)


def _misplaced(pods: Pods, settings: Settings) -> str:
    """Return why the GPUs are on the wrong container or have a request unlike their limit."""
    spec = pods.spec
    named = [(one.name or f"containers[{i}]", one) for i, one in enumerate(spec.containers)]
    model_name, model = named[spec.model_index] if named else ("the model container", None)
    for name, container in [*named, *(("an init container", c) for c in spec.init_containers)]:
        requests, limits = container.resources.requested(name), container.resources.limited(name)
        for resource in settings.gpus(requests.at_least(limits)):
            if container is not model:
                return f"{name} asks for {resource}. Give GPUs to {model_name} alone."
            if requests[resource] != limits[resource]:
                return (
                    f"{name} has a request of {requests[resource]} {resource} and a limit of "
                    f"{limits[resource]}. Kubernetes needs them equal, so set both to one number."
                )
    return ""


def _mixed(pods: Pods, of: Resolved | None, settings: Settings) -> str:
    """Return why these pods may not have the several types of GPU that they ask for."""
    types = sorted(pods.gpus_by_resource(settings))
    if len(types) > 1 and of and of.runtime:
        # A type that a model asks for is added to its runtime's, and does not replace it.
        alone = of_component(of.component, None, settings)
        own = {name for one in alone for name in one.gpus_by_resource(settings)}
        asked = [name for name in types if name in own]
        if asked and (inherited := [name for name in types if name not in own]):
            return (
                f"it asks for {asked[0]}, but {of.runtime.title} has {inherited[0]} written in, "
                f"and the pod would need both. Add {inherited[0]}: 0 to its limits, "
                f"or name a runtime for {asked[0]}."
            )
    if len({name.partition("/")[0] for name in types}) > 1:
        return (
            f"it asks for {' and '.join(types)}, but a model server runs on one vendor's GPUs. "
            f"Keep one."
        )
    return ""


def _adds_gpus(before: list[Pods], after: list[Pods], settings: Settings) -> bool:
    """Return whether an edit adds GPUs to any one pod, or to all the replicas of one together."""
    was = {pods.where: (pods.gpus(settings), pods.count) for pods in before}
    for pods in after:
        gpus, (had, count) = pods.gpus(settings), was.get(pods.where, (0, 0))
        if gpus > had or gpus * pods.count > had * count:
            return True
    return False


async def watch_serving(cluster: Cluster) -> None:
    for kind in KINDS:
        cluster.watch(kind)
    await cluster.answered()


def live_policy(cluster: Cluster, capacity: CapacityCheck) -> Policy:
    """Return the policy over a live cluster, whose runtimes are always current."""
    trusted = {cluster.client.namespace, *cluster.settings.dashboard_namespaces}
    return Policy(cluster, capacity, trusted)


async def policy_for_all(queue: Queue) -> Policy:
    """Return a policy that can judge every model and runtime that the cluster has now."""
    cluster, own = queue.cluster, queue.cluster.client.namespace
    namespaces = {one.namespace for one in cluster.records(SERVICES)}
    namespaces |= {one.namespace for one in cluster.records(RUNTIMES)}
    namespaces |= {one.namespace for one in cluster.records(LLM_SERVICES)}
    checks = {namespace: await capacity_in(queue, namespace) for namespace in {own, *namespaces}}

    def judge(pods: Workload) -> Verdict:
        return checks.get(pods.namespace, checks[own]).judge(pods)

    return live_policy(cluster, replace(checks[own], judge=judge))
