"""Which runtime KServe would select, and which others have a say in its ceiling."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpu_spawner.formats.kind import text
from gpu_spawner.formats.kserve.inference_service import Model
from gpu_spawner.formats.kserve.serving_runtime import ModelFormat, Runtime

_PROTOCOLS = ("v1", "v2", "grpc-v1", "grpc-v2")


@dataclass(frozen=True, slots=True)
class Runtimes:
    """Those that one namespace can see."""

    own: tuple[Runtime, ...]
    cluster: tuple[Runtime, ...]
    templates: tuple[Runtime, ...]

    def select(self, model: Model, multi_node: bool) -> Runtime | None:
        both = (*self.own, *self.cluster)
        if model.runtime:
            return next((r for r in (*both, *self.templates) if r.name == model.runtime), None)
        return _auto_selected(both, model.model_format, model.protocol_version, multi_node)

    def displaced(
        self, runtime: Runtime | None, model: Model | None, multi_node: bool
    ) -> list[Runtime]:
        """The admin's runtimes that would have been used, were it not for the tenant's."""
        if runtime and (runtime.kind == "ClusterServingRuntime" or runtime.template_in):
            return []
        admins = (*self.cluster, *self.templates)
        found: list[Runtime | None] = [r for r in admins if runtime and r.name == runtime.name]
        if runtime and runtime.spec.multi_model:
            found += self.templates
            found += _meshes(self.cluster, runtime.spec.supported_model_formats)
        if model:
            wanted = model.model_format
            # Naming a protocol or a version that no cluster runtime has must not shed the ceiling.
            exact = _auto_selected(self.cluster, wanted, model.protocol_version, multi_node)
            found.append(exact or self._for_format(wanted, multi_node))
            if not runtime:
                # ModelMesh may be the cluster's default, in which case one of these serves it.
                found += _meshes((*self.own, *admins), [wanted])
        elif runtime and not runtime.spec.multi_model:
            formats = runtime.spec.supported_model_formats
            found += (self._for_format(wanted, multi_node) for wanted in formats)
        return list({runtime.title: runtime for runtime in found if runtime}.values())

    def _for_format(self, wanted: ModelFormat, multi_node: bool) -> Runtime | None:
        any_version = ModelFormat(name=wanted.name)
        alike = _auto_selected(self.cluster, any_version, "", multi_node)
        return alike or _auto_selected(self.cluster, any_version, "", not multi_node)


def _meshes(runtimes: Iterable[Runtime], formats: Iterable[ModelFormat]) -> list[Runtime]:
    """The multi-model runtimes that ModelMesh could pick for any of these formats."""
    names = {wanted.name for wanted in formats}
    return [
        runtime
        for runtime in runtimes
        if runtime.spec.multi_model
        and not runtime.spec.disabled
        and any(f.auto_select and f.name in names for f in runtime.spec.supported_model_formats)
    ]


def _auto_selected(
    runtimes: Iterable[Runtime], wanted: ModelFormat, protocol: str, multi_node: bool
) -> Runtime | None:
    def supports(runtime: Runtime) -> bool:
        spec = runtime.spec
        return (
            not (spec.disabled or spec.multi_model)
            and (spec.worker_spec is not None) == multi_node
            and (not protocol or not spec.protocol_versions or protocol in spec.protocol_versions)
            and any(
                listed.auto_select
                and listed.name == wanted.name
                and text(wanted.version) in ("", text(listed.version))
                for listed in spec.supported_model_formats
            )
        )

    def rank(runtime: Runtime) -> tuple[bool, bool, int, int, float, str]:
        spec = runtime.spec
        priority = next(f.priority for f in spec.supported_model_formats if f.name == wanted.name)
        listed = (index for index, name in enumerate(_PROTOCOLS) if name in spec.protocol_versions)
        return (
            runtime.kind == "ClusterServingRuntime",
            priority is None,
            -(priority or 0),
            next(listed, len(_PROTOCOLS)),
            -runtime.created,
            runtime.name,
        )

    return min(filter(supports, runtimes), key=rank, default=None)
