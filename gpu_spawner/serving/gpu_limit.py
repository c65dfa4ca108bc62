"""How many GPUs one pod of a model may have, by the annotation `opendatahub.io/gpu-setting`.

The limit comes from the runtime that KServe selects. A tenant's own runtime cannot lift it, because
each of the admin's runtimes that it displaces must allow the count too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.gpus import MOST_GPUS
from gpu_spawner.core.model.settings import Mode, Settings
from gpu_spawner.formats.kind import text
from gpu_spawner.formats.kserve.inference_service import Component, ComponentSpec, Model
from gpu_spawner.formats.kserve.serving_runtime import GPU_SETTING, ModelFormat, Runtime, Workers
from gpu_spawner.serving.pods import of_component, of_runtime

_PROTOCOLS = ("v1", "v2", "grpc-v1", "grpc-v2")


_ASK = f"or ask a serving admin to change its {GPU_SETTING}."
_SHARED = (
    "Where the GPU is shared it counts as 1, since a second share gives a pod no more of it. "
    "Ask for no more, or add a node with enough whole GPUs."
)


@dataclass(frozen=True, slots=True)
class GpuLimit:
    """The runtimes that must each allow a count: the one that is used, and those it displaces."""

    runtimes: Sequence[Runtime]
    settings: Settings
    detected: int | None  # the most that one node has or can have; None if that cannot be known
    shared: bool = False  # whether any node gives out shares of a GPU
    source: str = "a runtime"  # what this kind of model takes its limit from

    def objection(self, count: int) -> str:
        """Return why one pod may not have this many GPUs, or nothing if it may."""
        if count and not self.runtimes and self.settings.strict_serving:
            return (
                f"it asks for {plural(count, 'GPU')} but uses no runtime, and in strict mode only "
                f"a runtime's {GPU_SETTING} can allow GPUs. Name {self.source} that has it."
            )
        found = (self._objection(runtime, count) for runtime in self.runtimes if count)
        problem = next(filter(None, found), "")
        return problem and f"it asks for {plural(count, 'GPU')} in one pod, but {problem}"

    def _objection(self, runtime: Runtime, count: int) -> str:
        setting, who = runtime.setting, runtime.title
        match setting.mode:
            case Mode.MEANINGLESS:
                return meaningless(runtime)
            case Mode.LIMIT if not setting.gpu_limit:
                return f"{who} allows none. Remove the GPUs, {_ASK}"
            case Mode.LIMIT if count > (most := setting.gpu_limit):
                return f"{who} allows at most {most}. Ask for {most} or fewer, {_ASK}"
            case Mode.AUTODETECT if self.detected is not None and count > self.detected:
                fix = _SHARED if self.shared else "Ask for no more, or add a larger node."
                return f"{who} allows as many as one node has, which is {self.detected}. {fix}"
            case Mode.HIDDEN:
                return self._unless_its_own(runtime, count, "hides the choice")
            case Mode.UNSET if self.settings.strict_serving:
                return self._unless_its_own(runtime, count, "has no setting, in strict mode")
        return ""

    def _unless_its_own(self, runtime: Runtime, count: int, why: str) -> str:
        """Object to any count but those that the runtime's author has chosen for its pods."""
        pods = of_runtime(runtime)
        if runtime.spec.worker_spec:
            plain = Component(("predictor",), ComponentSpec(worker_spec=Workers()), 1, Model())
            pods += of_component(plain, runtime, self.settings)
        if count in (own := {one.gpus(self.settings) for one in pods}):
            return ""
        return f"{runtime.title} {why} and has {max(own)} of its own. Leave the GPUs to it, {_ASK}"

    @property
    def applies(self) -> bool:
        """Whether any count at all could be refused."""
        return self.settings.strict_serving or any(
            r.setting.mode is not Mode.UNSET for r in self.runtimes
        )

    def choices(self, if_undetected: int) -> list[int]:
        """Return the counts to offer, or none where there is nothing to choose between."""
        setting = self.runtimes[0].setting
        detected = if_undetected if self.detected is None else self.detected
        most = detected if setting.mode is Mode.AUTODETECT else setting.gpu_limit
        allowed = [count for count in range(min(most, MOST_GPUS) + 1) if not self.objection(count)]
        return allowed if len(allowed) > 1 else []


def meaningless(runtime: Runtime) -> str:
    """Return what is wrong with a runtime's GPU setting, or nothing if it can be read."""
    if runtime.setting.mode is not Mode.MEANINGLESS:
        return ""
    return (
        f'{runtime.title} has {GPU_SETTING}: "{runtime.setting.text}", which means nothing, so it '
        f'allows no GPUs. Set it to a whole number, "autodetect" or "hidden".'
    )


@dataclass(frozen=True, slots=True)
class Runtimes:
    """The runtimes that one namespace can see, and the choice that KServe makes among them."""

    own: Sequence[Runtime]
    cluster: Sequence[Runtime]
    templates: Sequence[Runtime]

    def select(self, component: Component) -> Runtime | None:
        """Return the runtime that a component names, or else the one that KServe would pick."""
        if not (model := component.model):
            return None
        both, multi_node = (*self.own, *self.cluster), component.spec.worker_spec is not None
        if model.runtime:
            return next((r for r in (*both, *self.templates) if r.name == model.runtime), None)
        return _auto_selected(both, model.model_format, model.protocol_version, multi_node)

    def displaced(
        self, runtime: Runtime | None, model: Model | None, multi_node: bool
    ) -> list[Runtime]:
        """Return the admin's runtimes that would have been used, were it not for the tenant's."""
        if runtime and (runtime.kind == "ClusterServingRuntime" or runtime.template_in):
            return []
        admins = (*self.cluster, *self.templates)
        found: list[Runtime | None] = [r for r in admins if runtime and r.name == runtime.name]
        if runtime and runtime.spec.multi_model:
            found += self.templates
            found += _meshes(self.cluster, runtime.spec.supported_model_formats)
        if model:
            wanted = model.model_format
            # Naming a protocol or a version that no cluster runtime has must not shed the limit.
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
    """Return the multi-model runtimes that ModelMesh could pick for any of these formats."""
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
