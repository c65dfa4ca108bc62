"""How many GPUs one pod may have, by `opendatahub.io/gpu-setting`."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.gpu_setting import MOST_GPUS, Mode
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.kserve.serving_runtime import GPU_SETTING, Runtime
from gpu_spawner.serving.merging import own_gpus

_ASK = f"or ask a serving admin to change its {GPU_SETTING}."
_SHARED = (
    "Where the GPU is shared it counts as 1, since a second share gives a pod no more of it. "
    "Ask for no more, or add a node with enough whole GPUs."
)


@dataclass(frozen=True, slots=True)
class Ceiling:
    """Each of these runtimes must allow a count: the one that is used, and those it displaces."""

    runtimes: Sequence[Runtime]
    settings: Settings
    detected: int | None  # the most that one node has or can have; None if that cannot be known
    shared: bool = False  # whether any node gives out shares of a GPU
    source: str = "a runtime"  # what this kind of model takes its ceiling from

    def objection(self, count: int) -> str:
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
            case Mode.CEILING if not setting.ceiling:
                return f"{who} allows none. Remove the GPUs, {_ASK}"
            case Mode.CEILING if count > (most := setting.ceiling):
                return f"{who} allows at most {most}. Ask for {most} or fewer, {_ASK}"
            case Mode.AUTODETECT if self.detected is not None and count > self.detected:
                fix = _SHARED if self.shared else "Ask for no more, or add a larger node."
                return f"{who} allows as many as one node has, which is {self.detected}. {fix}"
        fixed = setting.mode is Mode.HIDDEN or (
            setting.mode is Mode.UNSET and self.settings.strict_serving
        )
        if fixed and count not in (own := own_gpus(runtime, self.settings)):
            why = (
                "hides the choice"
                if setting.mode is Mode.HIDDEN
                else "has no setting, in strict mode"
            )
            return f"{who} {why} and has {max(own)} of its own. Leave the GPUs to it, {_ASK}"
        return ""

    @property
    def limits(self) -> bool:
        return self.settings.strict_serving or any(
            r.setting.mode is not Mode.UNSET for r in self.runtimes
        )

    def choices(self, if_undetected: int) -> list[int]:
        """The counts to offer. Empty when there is no selection."""
        setting = self.runtimes[0].setting
        detected = if_undetected if self.detected is None else self.detected
        most = detected if setting.mode is Mode.AUTODETECT else setting.ceiling
        allowed = [count for count in range(min(most, MOST_GPUS) + 1) if not self.objection(count)]
        return allowed if len(allowed) > 1 else []


def meaningless(runtime: Runtime) -> str:
    if runtime.setting.mode is not Mode.MEANINGLESS:
        return ""
    return (
        f'{runtime.title} has {GPU_SETTING}: "{runtime.setting.text}", which means nothing, so it '
        f'allows no GPUs. Set it to a whole number, "autodetect" or "hidden".'
    )
