"""Whether a reservation can be kept. The command, the page and the dispatcher all ask here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.scheduling.reservable import Limit, Reservable
from gpu_spawner.core.scheduling.snapshot import Snapshot

# Weekly windows in different zones drift against each other, and after a year they repeat.
_YEAR = 53 * WEEK


@dataclass(frozen=True, slots=True)
class Over:
    """Its window has closed."""


@dataclass(frozen=True, slots=True)
class Unknown:
    what: Literal["team", "model", "node"]
    name: str
    known: frozenset[str]


@dataclass(frozen=True, slots=True)
class Exceeds:
    limit: Limit
    at: float | None = None  # when it clashes with others, or None if it is too much alone


@dataclass(frozen=True, slots=True)
class AlreadyClosed:
    by: Reservation
    at: float


Refusal = Over | Unknown | Exceeds | AlreadyClosed


def refusal(new: Reservation, snapshot: Snapshot, now: float) -> Refusal | None:
    """Why it cannot stand beside the snapshot's reservations. It replaces one of the same name."""
    if not new.window(now):
        return Over()
    reservable = Reservable(snapshot)
    if unknown := _unknown(new, snapshot, reservable):
        return unknown
    if limit := _exceeded(reservable, new, [new]):
        return Exceeds(limit)
    others = [one for one in snapshot.reservations if one.name != new.name]
    for at, beside in _overlaps(new, others, now):
        if same := next((one for one in beside if one.node and one.node == new.node), None):
            return AlreadyClosed(same, at)
        if limit := _exceeded(reservable, new, [*beside, new]):
            return Exceeds(limit, at)
    return None


def open_at(reservations: Sequence[Reservation], moment: float) -> tuple[Reservation, ...]:
    return tuple(
        one for one in reservations if (found := one.window(moment)) and found.start <= moment
    )


def _unknown(new: Reservation, snapshot: Snapshot, reservable: Reservable) -> Unknown | None:
    if new.node and new.node not in snapshot.nodes_by_name:
        return Unknown("node", new.node, frozenset(snapshot.nodes_by_name))
    if new.team and snapshot.forest.trees and new.team not in snapshot.forest.teams:
        return Unknown("team", new.team, frozenset(snapshot.forest.teams))
    if new.model and not reservable.of(new.model):
        return Unknown("model", new.model, frozenset(one.model for one in reservable.stock))
    return None


def _exceeded(
    reservable: Reservable, new: Reservation, together: Sequence[Reservation]
) -> Limit | None:
    return next((one for one in reservable.limits(new, together) if one.reserved > one.size), None)


def _overlaps(
    new: Reservation, others: Sequence[Reservation], now: float
) -> Iterator[tuple[float, tuple[Reservation, ...]]]:
    """Each set of the others that is ever open beside `new`, with the first time that it is."""
    horizon = max(now, new.start, *(one.start for one in others)) + _YEAR
    seen: set[tuple[Reservation, ...]] = {()}
    for window in new.windows(now, horizon):
        since, until = max(now, window.start), min(window.end, horizon)
        starts = {max(since, found.start) for one in others for found in one.windows(since, until)}
        for at in sorted(starts):
            if (beside := open_at(others, at)) not in seen:
                seen.add(beside)
                yield at, beside
