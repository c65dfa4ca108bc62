"""The line as its readers see it: each workload's place, its reason in words, and its estimate."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from gpu_spawner.core.messages import admins, controls, users
from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import Line

# Estimates are shown to the minute.
_NOTICEABLE = 60


@dataclass(frozen=True, slots=True)
class Place:
    uid: str  # tells it from a later workload of the same name
    reason: str  # an outcome, or over-budget
    message: str  # for admins
    notice: str  # for notebook users
    position: int | None = None
    starts_by: float | None = None
    expected: bool = False  # `starts_by` is no promise
    available: bool = False  # it has let its turn pass, but could still take it
    overtaken: bool = False
    moved: str = ""  # for notebook users: what an admin's control has done to this place
    moved_at: float = 0  # when, if that moved its estimate


def places_in(line: Line) -> dict[str, Place]:
    """Return each waiting workload's place by its key, front first."""
    positions = line.positions

    @cache
    def words(verdict: Verdict) -> tuple[str, str]:
        return admins.explain(verdict), users.explain(verdict)

    places = {}
    for workload, *_ in line.considered:
        key, verdict = workload.key, line.verdicts[workload.key]
        message, notice = words(verdict)
        if workload.phase is Phase.HELD:
            message, notice = controls.HELD, controls.YOU_ARE_HELD
        elif key in line.preempting and (
            workload.phase is Phase.PREEMPTING or not workload.submitter.offer_hold
        ):
            message, notice = f"{message} {admins.RECLAIMING}", f"{notice} {users.RECLAIMING}"
        elif passed := line.passed.get(key):
            message, notice = (
                f"{message} {admins.PASSED[passed]}",
                f"{notice} {users.PASSED[passed]}",
            )
        estimate = line.estimates.get(key)
        places[key] = Place(
            workload.uid,
            verdict.reason,
            message,
            notice,
            positions.by_key.get(key),
            estimate.at if estimate else None,
            bool(estimate and estimate.expected),
            key in line.passing,
            positions.overtaken(workload),
        )
    return places


def with_moves(
    before: Mapping[str, Place], after: Mapping[str, Place], controlled: Mapping[str, float]
) -> dict[str, Place]:
    """Return `after`, telling each place what an admin's control has done to it, while that holds.

    `controlled` says when an admin acted on each uid, if that was between the two lines.
    """
    places, at = dict(after), max(controlled.values(), default=0)
    for key, place in after.items():
        was = before.get(key)
        # Those that were acted on are told that instead.
        if was is None or was.uid != place.uid or place.uid in controlled:
            continue
        estimate = _change_of_estimate(was.starts_by, place.starts_by)
        if at and estimate:
            places[key] = replace(place, moved=estimate, moved_at=at)
        elif at and not place.starts_by and 0 < (was.position or 0) < (place.position or 0):
            places[key] = replace(place, moved=controls.PASSED)
        elif was.moved and not estimate and (was.moved_at or was.position == place.position):
            places[key] = replace(place, moved=was.moved, moved_at=was.moved_at)
    return places


def _change_of_estimate(was: float | None, now: float | None) -> str:
    if was and now:
        if abs(now - was) < _NOTICEABLE:
            return ""
        return controls.LATER if now > was else controls.EARLIER
    if was:
        return controls.NO_LONGER_ESTIMATED
    return controls.NOW_ESTIMATED if now else ""
