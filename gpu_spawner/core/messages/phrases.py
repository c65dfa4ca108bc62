"""The small pieces that sentences are made of: names, numbers, amounts and lengths of time."""

import re

from gpu_spawner.core.model.gpus import GpuModel, GpuNeed
from gpu_spawner.core.model.resources import CPU, PODS, is_extended, model_of

# The C0 and C1 controls, and the characters that end a line or reverse its direction.
_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
IN_A_LINE = re.compile(_CONTROL)
_IN_A_STREAM = re.compile(rf"(?!\t|\r?\n){_CONTROL}")


def escaped(text: str, controls: re.Pattern[str] = _IN_A_STREAM) -> str:
    """Write control characters in JSON's notation, so that JSON keeps its value."""
    return controls.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def ordinal(count: int) -> str:
    teen = count % 100 in (11, 12, 13)
    return f"{count}{'th' if teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(count % 10, 'th')}"


def duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length and seconds % length == 0:
            return plural(seconds // length, unit)
    return plural(round(seconds / 60), "minute") if seconds > 120 else plural(seconds, "second")


def rough_duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return plural(round(seconds / length), unit)
    return plural(max(0, round(seconds)), "second")


def exact_duration(seconds: float) -> str:
    """Return a length such as 1h05m, exact enough that two reports can be compared."""
    if round(seconds) < 60:
        return f"{seconds:.0f}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m"


def number(resource: str, count: int) -> str:
    if resource == CPU:
        return f"{count / 1000:g}"
    return str(count) if is_extended(resource) or resource == PODS else _bytes(count)


def amount(resource: str, count: int) -> str:
    if model := model_of(resource):
        return plural(count, f"{GpuModel(name=model).title} GPU")
    if is_extended(resource):
        return plural(count, "GPU")
    if resource == CPU:
        return plural(count / 1000, "CPU")
    if resource == PODS:
        return plural(count, "server slot")
    return f"{_bytes(count)} of {resource.replace('ephemeral-storage', 'scratch disk')}"


def needed(need: GpuNeed) -> str:
    """Return a phrase such as "a GPU of model A or B with 40 GB of memory"."""
    models = need.models or filter(None, (need.only,))
    which = f" of model {names}" if (names := " or ".join(models)) else ""
    memory = f" with {_bytes(need.memory * 2**20)} of memory" if need.memory else ""
    return f"a {'whole ' * need.whole}GPU{which}{memory}"


def gpu_memory(model: GpuModel) -> str:
    return f"{round(model.memory / 1024, 1 if model.shared else 0):g} GB"


def plural(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 's'}"


def _bytes(count: int) -> str:
    return f"{round(count / 2**30, 1):g} GB" if count >= 2**30 else f"{count // 2**20} MB"


def capitalised(clause: str) -> str:
    """Return the clause with a capital. Unlike `str.capitalize`, leave the names in it alone."""
    return clause[:1].upper() + clause[1:]
