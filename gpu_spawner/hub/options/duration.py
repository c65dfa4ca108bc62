"""The option `duration`: asking for less time than the limit."""

from gpu_spawner.core.messages import phrases
from gpu_spawner.formats import profile as stored_keys
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import parse_whole
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options.names import DURATION, GPU, PROFILE
from gpu_spawner.hub.options.resolve import ResolvedOptions

_USUAL = tuple(int(3600 * hours) for hours in (0.25, 0.5, 1, 2, 4, 8, 12, 24, 48, 72, 168))


def resolve(
    resolved: ResolvedOptions, asked: Json, stored: int, limit: int | None, enforced: bool
) -> None:
    """Only a part of a limit is remembered. With no limit, the page has no field to show it in."""
    resolved.options.pop(DURATION, None)
    # A request that says what to start, but not for how long, means the whole limit.
    if DURATION in asked or asked.get(GPU) is not None or asked.get(PROFILE):
        seconds = _asked(asked.get(DURATION), limit, enforced)
        resolved.to_store[stored_keys.DURATION] = seconds if seconds < (limit or 0) else 0
    else:
        seconds = stored if stored < (limit or 0) else 0
    if seconds:
        resolved.options[DURATION] = seconds


def _asked(value: object, limit: int | None, enforced: bool) -> int:
    if value in (None, ""):
        return 0
    if not (seconds := parse_whole(value)):
        raise Refusal(
            f'The option "{DURATION}" must be a whole number of seconds above 0, such as 3600, '
            f"not {str(value)[:40]!r}."
        )
    if not enforced:
        raise Refusal(f'The option "{DURATION}" must be left out: this hub has no time limits.')
    if limit and seconds > limit:
        raise Refusal(
            f'The option "{DURATION}" is {seconds} seconds, but your server may run for at most '
            f"{phrases.duration(limit)}. Ask for {limit} or less."
        )
    return seconds


def offered(limit: int | None, chosen: int) -> list[tuple[str, str]]:
    """The values and labels of the form's field. The last, which is empty, is the whole limit."""
    if not limit:
        return []
    shorter = sorted(seconds for seconds in {*_USUAL, chosen} if 0 < seconds < limit)
    whole = ("", f"{phrases.duration(limit)} (the limit)")
    return [*((str(seconds), phrases.duration(seconds)) for seconds in shorter), whole]
