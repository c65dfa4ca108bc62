"""Reservations: reading one, and making one from what a person typed."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

import msgspec

from gpu_spawner.core.model.reservation import DEFAULT_GRACE, WEEK, Reservation
from gpu_spawner.formats.kind import FieldError as FieldError
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    Scalar,
    bounded,
    convert,
    seconds,
    text,
)
from gpu_spawner.formats.times import (
    check_zone,
    format_time,
    parse_duration,
    parse_seconds,
    parse_time,
    parse_zone,
    split_zone,
)

T = TypeVar("T")


class ReservationState(StrEnum):
    PENDING = "Pending"  # no dispatcher has checked it
    ACCEPTED = "Accepted"
    REFUSED = "Refused"
    ENDED = "Ended"


class Spec(Fields, omit_defaults=True, forbid_unknown_fields=True):
    team: Scalar = ""
    gpus: int = 0
    model: Scalar = ""
    node: Scalar = ""
    start: Any = msgspec.field(default="", name="from")  # YAML may have made a datetime of it
    time_zone: str = ""
    length: Scalar = msgspec.field(default="", name="for")
    weekly: bool = False
    stop_running: bool = False
    grace: Scalar = ""


class Status(Fields, omit_defaults=True):
    state: str = ReservationState.PENDING
    message: str = ""
    in_the_way: tuple[str, ...] = ()
    observed_generation: int = 0
    accepted_from: datetime | None = None  # the start that was last accepted


class _Write(Fields):
    time: datetime | None = None
    subresource: str = ""


class _Meta(Meta):
    managed_fields: list[_Write] = []


class _Reservation(Object):
    metadata: _Meta = msgspec.field(default_factory=_Meta)
    spec: Spec = msgspec.field(default_factory=Spec)
    status: Status = msgspec.field(default_factory=Status)


@dataclass(frozen=True, slots=True)
class ReservationObject:
    meta: Meta
    spec: Spec
    status: Status
    reservation: Reservation | None  # None if it has a fault
    fault: str = ""
    doubt: str = ""  # what would be a fault in its wording, had it not been accepted already
    written: float = 0  # when its spec was, or 0 if the API server does not say

    @property
    def checked(self) -> bool:
        """Whether its status is about its present spec."""
        judged = self.status.state != ReservationState.PENDING
        return judged and self.status.observed_generation == self.meta.generation

    @property
    def accepted_from(self) -> float:
        """The start that was last accepted, or 0. The first release did not store it."""
        is_accepted = self.status.state in (ReservationState.ACCEPTED, ReservationState.ENDED)
        own = self.reservation.start if self.reservation and is_accepted else 0
        return seconds(self.status.accepted_from) or own

    def not_before(self, now: float) -> float:
        """Return the moment before which its start is in the past.

        That is when it was written, however late it is judged. An edit to one that had begun may
        keep its start, or move a weekly one within that week.
        """
        written, begun = self.written or now, self.accepted_from
        return min(written, begun - WEEK * self.spec.weekly) if 0 < begun <= written else written

    def with_status(self, status: Status) -> Json:
        spec, written = msgspec.to_builtins(self.spec), msgspec.to_builtins(status)
        return RESERVATIONS.resource.manifest(self.meta.for_update, spec=spec, status=written)


def accepted(found: Iterable[ReservationObject]) -> list[Reservation]:
    """Return the reservations in force, oldest first.

    An edit leaves no gap, but stops no work until it has been checked.
    """
    records = (
        one.reservation if one.checked else replace(one.reservation, stops=False)
        for one in found
        if one.reservation and one.status.state == ReservationState.ACCEPTED
    )
    return sorted(records, key=lambda record: (record.created, record.name))


def manifest(name: str, namespace: str, typed: Json, now: float) -> Json:
    """Return a Reservation from a typed spec, in which a time like "Tue 14:00" becomes a date."""
    spec = convert(typed, Spec, "spec")
    when, zone_name = split_zone(str(spec.start))
    zone = _field("timeZone", parse_zone, zone_name or spec.time_zone)
    as_typed = msgspec.structs.replace(spec)
    if when:
        spec.start = format_time(_field("from", lambda one: parse_time(one, zone, now), when))
    spec.time_zone = str(zone)
    _check_wording(as_typed, _record(name, spec, now), now)
    meta = {"name": name, "namespace": namespace}
    return RESERVATIONS.resource.manifest(meta, spec=msgspec.to_builtins(spec))


def _read(found: _Reservation) -> ReservationObject:
    meta, spec, status = found.metadata, found.spec, found.status
    created, record, doubt = seconds(meta.creation_timestamp), None, ""
    try:
        record = _record(meta.name, spec, created)
        _check_wording(spec, record)
    except FormatError as error:
        if not record or status.state not in (ReservationState.ACCEPTED, ReservationState.ENDED):
            return ReservationObject(meta, spec, status, None, str(error))
        doubt = str(error)
    edits = (seconds(one.time) for one in meta.managed_fields if not one.subresource)
    written = max(edits, default=0) if meta.generation > 1 else created
    return ReservationObject(meta, spec, status, record, doubt=doubt, written=written)


def _check_wording(spec: Spec, record: Reservation, now: float | None = None) -> None:
    """Raise FieldError for what can be read, but probably not as it was meant."""
    for name, length in (("for", spec.length), ("grace", spec.grace)):
        if length != "":
            _field(name, parse_duration, length)
    when, _ = split_zone(str(spec.start))
    _field("timeZone", lambda one: check_zone(one, record.zone, spec.weekly, now), when)


def _record(name: str, spec: Spec, created: float) -> Reservation:
    team, model, node = (text(value).strip() for value in (spec.team, spec.model, spec.node))
    if node and (team or model or spec.gpus):
        raise FieldError("node", "maintenance takes a whole node. Give no team, GPUs or model.")
    if not (node or team):
        raise FieldError("team", "it is missing. Name a team, or else a node for maintenance.")
    if team and spec.gpus < 1:
        raise FieldError("gpus", "say how many GPUs to reserve, 1 or more.")
    when, zone_name = split_zone(str(spec.start))
    if not when:
        raise FieldError("from", 'it is missing. Write a time such as "2027-03-02 14:00".')
    zone = _field("timeZone", parse_zone, zone_name or spec.time_zone)
    return Reservation(
        name,
        _field("from", lambda one: parse_time(one, zone), when).timestamp(),
        _length(spec, endless=bool(node) and not spec.weekly),
        team=team,
        gpus=bounded(spec.gpus, "spec.gpus"),
        model=model,
        node=node,
        weekly=spec.weekly,
        zone=zone,
        stops=spec.stop_running,
        grace=DEFAULT_GRACE if spec.grace == "" else _field("grace", parse_seconds, spec.grace),
        created=created,
    )


def _length(spec: Spec, endless: bool) -> float:
    if spec.length == "" and endless:
        return math.inf
    if spec.length == "" or not (length := _field("for", parse_seconds, spec.length)):
        raise FieldError("for", "say how long it lasts, such as 2h.")
    if spec.weekly and length >= WEEK:
        raise FieldError("for", "a weekly window must be shorter than 7d.")
    return length


def _field(name: str, parse: Callable[[str], T], value: Scalar) -> T:
    try:
        return parse(text(value))
    except ValueError as error:
        raise FieldError(name, error) from None


def _salvage(document: Json, problem: str) -> ReservationObject:
    """Keep one with a field that we do not know, so that its refusal can name the field."""
    found = RESERVATIONS.from_json({**document, "spec": {}})
    return replace(found, fault=f"It cannot be read: {problem}")


RESERVATIONS: Kind[ReservationObject] = Kind(
    Resource("gpu-spawner.internal/v1", "Reservation"), _Reservation, _read, _salvage, optional=True
)
