"""Telling those who wait what an admin's control has done to their place."""

from collections.abc import Mapping
from dataclasses import replace

from gpu_spawner.core.messages import controls
from gpu_spawner.core.messages.places import Place

# Estimates are shown to the minute.
_NOTICEABLE = 60


def with_moves(
    before: Mapping[str, Place], after: Mapping[str, Place], controlled: Mapping[str, float]
) -> dict[str, Place]:
    """`after`, with each move explained for as long as the place stays as that move left it.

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
