"""The GPU policy for model servers. The commands and the webhook all ask it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpu_spawner.core.settings import Settings
from gpu_spawner.formats.inference_service import SERVICE_LABEL, SERVICES, Component, Service
from gpu_spawner.formats.kind import Json, Kind, Meta
from gpu_spawner.formats.serving_runtime import CLUSTER_RUNTIMES, RUNTIMES, TEMPLATES, Runtime
from gpu_spawner.formats.snapshot import Source, settings_of
from gpu_spawner.serving import merging, shaping
from gpu_spawner.serving.ceiling import Ceiling, meaningless
from gpu_spawner.serving.merging import Pods
from gpu_spawner.serving.outlook import Outlook
from gpu_spawner.serving.selection import Runtimes

KINDS: tuple[Kind[Any], ...] = (RUNTIMES, CLUSTER_RUNTIMES, TEMPLATES, SERVICES)

_MODELMESH = "modelmesh-serving-"


@dataclass(slots=True)
class Finding:
    title: str
    refusal: str = ""
    runtime: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def message(self) -> str:
        return self.refusal and f"{self.title} is refused: {self.refusal}"


@dataclass(frozen=True)
class Policy:
    source: Source
    outlook: Outlook | None  # None to judge the policy alone, without capacity or quota
    # Where `servingruntimes-config` counts. None for files, which are all the admin's own.
    trusted: Collection[str] | None = None

    @property
    def settings(self) -> Settings:
        return settings_of(self.source)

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

    def ceiling_of(self, runtime: Runtime) -> Ceiling:
        multi_node = runtime.spec.worker_spec is not None
        displaced = self.runtimes(runtime.namespace).displaced(runtime, None, multi_node)
        return self._ceiling([runtime, *displaced])

    def _ceiling(self, runtimes: Sequence[Runtime]) -> Ceiling:
        return Ceiling(runtimes, self.settings, self.outlook.most_gpus if self.outlook else None)

    def _resolve(self, service: Service, component: Component) -> tuple[Runtime | None, Ceiling]:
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

    def pods_of(self, service: Service) -> list[Pods]:
        return [
            pods
            for component in service.components
            for pods in merging.of_component(
                component, self._resolve(service, component)[0], self.settings
            )
        ]

    def complete(self, manifest: Json) -> None:
        """Give an InferenceService the resources and placement that its GPUs need."""

        def blocks() -> list[tuple[Json, Component, Runtime | None]]:
            service = SERVICES.from_json(manifest)
            return [
                (_at(manifest["spec"], c.path), c, self._resolve(service, c)[0])
                for c in service.components
            ]

        named = [shaping.complete_block(*found, self.settings) for found in blocks()]
        for (block, component, runtime), names_gpus in zip(blocks(), named, strict=True):
            pods = merging.of_component(component, runtime, self.settings)
            if names_gpus or any(one.gpus(self.settings) for one in pods):
                shaping.place_block(block, runtime, pods, self.settings)

    def judge_service(self, service: Service, before: Service | None = None) -> Finding:
        finding, settings = Finding(service.title), self.settings
        all_pods: list[Pods] = []
        for component in service.components:
            runtime, ceiling = self._resolve(service, component)
            pods = merging.of_component(component, runtime, settings)
            all_pods += pods
            self._hold_to(ceiling, pods, finding)
            if component.spec.resource_claims and ceiling.limits:
                finding.refusal = finding.refusal or (
                    f"{component.where}.resourceClaims cannot be counted against the runtime's "
                    f"ceiling. Ask for GPUs under resources.limits instead."
                )
            if component.model and not runtime and any(one.gpus(settings) for one in pods):
                wanted = component.model.runtime or f"for {component.model.model_format.name}"
                finding.warnings.append(f"There is no runtime {wanted}, so it cannot run yet.")
        return self._concluded(
            finding, service.namespace, all_pods, self.pods_of(before) if before else None
        )

    def judge_runtime(self, runtime: Runtime, before: Runtime | None = None) -> Finding:
        finding, pods = Finding(runtime.title), merging.of_runtime(runtime)
        self._hold_to(self.ceiling_of(runtime), pods, finding)
        # A cluster runtime has no team, and may well be installed before its nodes are.
        namespace = runtime.namespace if runtime.kind == "ServingRuntime" else None
        return self._concluded(
            finding, namespace, pods, merging.of_runtime(before) if before else None
        )

    def judge_pod(self, meta: Meta, pods: Pods) -> Finding:
        """Its ceiling comes from the runtime behind it. The pod's own annotations count for nothing."""
        finding = Finding("This GPU pod")
        runtimes = self.runtimes(meta.namespace)
        mesh = (
            meta.label("name").removeprefix(_MODELMESH)
            if "modelmesh-service" in meta.labels
            else None
        )
        ceilings = [
            self.ceiling_of(r) for r in (*runtimes.own, *runtimes.cluster) if r.name == mesh
        ][:1]
        for service in self.source.records(SERVICES) if SERVICE_LABEL in meta.labels else ():
            if (service.namespace, service.name) == (meta.namespace, meta.label(SERVICE_LABEL)):
                ceilings += (self._resolve(service, c)[1] for c in service.components)
        serves = mesh is not None or SERVICE_LABEL in meta.labels
        if not serves:
            return finding
        fallback = self._ceiling(runtimes.templates if mesh is not None else ())
        objections = [c.objection(pods.gpus(self.settings)) for c in ceilings or [fallback]]
        # Nothing on a pod says reliably which component it is, so any one may vouch for it.
        finding.refusal = objections[0] if all(objections) else ""
        return self._concluded(finding, meta.namespace, [pods], None)

    def _hold_to(self, ceiling: Ceiling, all_pods: list[Pods], finding: Finding) -> None:
        for pods in all_pods:
            problem = ceiling.objection(pods.gpus(self.settings))
            problem = problem and f"{pods.where}: {problem}"
            finding.refusal = (
                finding.refusal or problem or next(merging.misplaced(pods, self.settings), "")
            )
        for warning in filter(None, map(meaningless, ceiling.runtimes)):
            if warning not in finding.warnings and warning not in finding.refusal:
                finding.warnings.append(warning)
        finding.runtime = finding.runtime or next((r.title for r in ceiling.runtimes), "")

    def _concluded(
        self, finding: Finding, namespace: str | None, pods: list[Pods], before: list[Pods] | None
    ) -> Finding:
        settings = self.settings
        with_gpus = [one for one in pods if one.gpus(settings)]
        if with_gpus and not finding.refusal and self.outlook and namespace is not None:
            refusal, warning = self.outlook.on(namespace, with_gpus, before, settings)
            via = (
                f" It uses {finding.runtime}." if finding.runtime not in ("", finding.title) else ""
            )
            finding.refusal = refusal and refusal + via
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
