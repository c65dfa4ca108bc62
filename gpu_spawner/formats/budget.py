"""Budgets: reading one, writing what has been spent, and making one from what a person typed."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from typing import Annotated, Any, TypeVar

import msgspec

from gpu_spawner.core.model.budget import Account, Budget, Charge, Every, Spending, TopUp
from gpu_spawner.formats.kind import (
    FieldError,
    Fields,
    Json,
    Kind,
    Meta,
    Object,
    Resource,
    Scalar,
    convert,
    seconds,
    text,
)
from gpu_spawner.formats.times import format_time, parse_time, parse_zone, split_zone

T = TypeVar("T")

MOST_HOURS = 10**9
_HAS_A_CLOCK = re.compile(r":|\d ?[ap]m\b|^(in |now|\+)", re.IGNORECASE)
_Amount = Annotated[float, msgspec.Meta(ge=0)]


class _TopUp(Fields, omit_defaults=True):
    hours: _Amount
    at: datetime
    user: str = ""


class Spec(Fields, omit_defaults=True, forbid_unknown_fields=True):
    team: Scalar = ""
    hours: Scalar = ""
    every: Scalar = ""
    until: Any = ""  # YAML may have made a date of it
    each_user: bool = False
    model: Scalar = ""
    time_zone: str = ""
    top_ups: list[_TopUp] = []


class _Charge(Fields, omit_defaults=True):
    uid: str
    gpus: Annotated[int, msgspec.Meta(ge=0)]
    began: _Amount
    time_limit: _Amount = 0
    placed: bool = True


class _Account(Fields, omit_defaults=True):
    user: str = ""
    gpu_seconds: _Amount = 0
    at: _Amount = 0
    running: list[_Charge] = []


class Status(Fields, omit_defaults=True):
    """What has been spent, and of which scope. Times are in seconds since the epoch."""

    team: str = ""
    model: str = ""
    each_user: bool = False
    every: str = ""
    at: _Amount = 0
    # A list, since the API server would repeat each key of a map in `managedFields`.
    accounts: list[_Account] = []


class _Budget(Object):
    spec: Spec = msgspec.field(default_factory=Spec)
    status: Status = msgspec.field(default_factory=Status)


@dataclass(frozen=True, slots=True)
class BudgetObject:
    meta: Meta
    spec: Spec
    budget: Budget  # if it has a fault, with the fields that could be read
    readable: bool = True  # if not, its status must be left as it is

    @property
    def fault(self) -> str:
        return self.budget.fault

    def with_spending(self, spending: Spending) -> Json:
        """Return a manifest for the status subresource."""
        accounts = [
            _Account(
                user=user,
                gpu_seconds=round(one.gpu_seconds, 3),
                at=one.at,
                running=[_Charge(**charge._asdict()) for charge in sorted(one.charges)],
            )
            for user, one in spending.accounts.items()
        ]
        scope = dict(zip(("team", "model", "each_user", "every"), self.budget.scope, strict=True))
        status = msgspec.structs.replace(Status(at=spending.at, accounts=accounts), **scope)
        spec, written = msgspec.to_builtins(self.spec), msgspec.to_builtins(status)
        return BUDGETS.resource.manifest(self.meta.for_update, spec=spec, status=written)


def manifest(name: str, namespace: str, typed: Json, now: float) -> Json:
    """Return a Budget from a typed spec, or raise FormatError. A relative `until` is fixed."""
    spec = convert(typed, Spec, "spec")
    when, zone_name = split_zone(str(spec.until))
    spec.time_zone, spec.until = zone_name or spec.time_zone, when
    budget, errors = _record(name, spec, now)
    if errors:
        raise errors[0]
    if budget.until <= now:
        raise FieldError("until", f'"{when}" is in the past. Write a later date.')
    if _HAS_A_CLOCK.search(when):
        spec.until = format_time(datetime.fromtimestamp(budget.until, budget.zone))
    elif when:
        spec.until = datetime.fromtimestamp(budget.until - 1, budget.zone).date().isoformat()
    spec.hours = int(budget.hours) if budget.hours.is_integer() else budget.hours
    spec.team, spec.model = budget.team, budget.model
    spec.every, spec.time_zone = budget.every.value, str(budget.zone)
    meta = {"name": name, "namespace": namespace}
    return BUDGETS.resource.manifest(meta, spec=msgspec.to_builtins(spec))


def _record(name: str, spec: Spec, now: float | None = None) -> tuple[Budget, list[FieldError]]:
    """Return the budget, with a default for each field that has one of the errors."""
    errors: list[FieldError] = []

    def read(field: str, parse: Callable[[str], T], value: Scalar, default: T) -> T:
        try:
            return parse(text(value).strip())
        except ValueError as error:
            errors.append(FieldError(field, error))
            return default

    when, zone_name = split_zone(str(spec.until))
    zone = read("timeZone", parse_zone, zone_name or spec.time_zone, parse_zone(""))
    budget = Budget(
        name,
        read("team", _team, spec.team, ""),
        read("hours", _hours, spec.hours, 0.0),
        read("every", _every, spec.every, Every.ONCE),
        read("until", lambda one: _until(one, zone, now), when, math.inf),
        spec.each_user,
        text(spec.model).strip(),
        zone,
        top_ups=tuple(TopUp(one.hours, seconds(one.at), one.user) for one in spec.top_ups),
    )
    return budget, errors


def _team(written: str) -> str:
    if not written:
        raise ValueError("it is missing. Name the team whose work is to be charged.")
    return written


def _hours(written: str) -> float:
    number = re.fullmatch(r"(\d*\.?\d+(?:e[+-]?\d+)?) ?(?:h|hours?)?", written, re.IGNORECASE)
    if not (number and float(number[1]) <= MOST_HOURS):
        problem = f'"{written[:40]}" is not a number of GPU-hours' if written else "it is missing"
        raise ValueError(f"{problem}. Write one such as 500 or 12.5.")
    return float(number[1])


def _every(written: str) -> Every:
    try:
        return Every("" if written.lower() == "once" else written.lower())
    except ValueError:
        raise ValueError(
            f'"{written[:40]}" is not a period. Write week or month, or leave it out.'
        ) from None


def _until(written: str, zone: tzinfo, now: float | None) -> float:
    """Return when the budget ends. A date with no time of day is its last day."""
    if not written:
        return math.inf
    moment = parse_time(written, zone, now)
    return (moment if _HAS_A_CLOCK.search(written) else moment + timedelta(days=1)).timestamp()


def _read(found: _Budget) -> BudgetObject:
    meta, status = found.metadata, found.status
    budget, errors = _record(meta.name, found.spec)
    accounts = {
        one.user: Account(
            one.gpu_seconds,
            one.at,
            frozenset(Charge(*msgspec.structs.astuple(charge)) for charge in one.running),
        )
        for one in status.accounts
        if (status.team, status.model, status.each_user, status.every) == budget.scope
    }
    budget = replace(
        budget,
        created=seconds(meta.creation_timestamp),
        fault=" ".join(map(str, errors)),
        spending=Spending(status.at, accounts),
    )
    return BudgetObject(meta, found.spec, budget)


def _salvage(document: Json, problem: str) -> BudgetObject:
    """Keep one that cannot be decoded, so that it goes on holding its team's work back."""
    spec = document.get("spec")
    team = str(spec.get("team", "")) if isinstance(spec, dict) else ""
    found = BUDGETS.from_json({**document, "spec": {"team": team}, "status": {}})
    budget = replace(found.budget, fault=f"It cannot be read: {problem}")
    return replace(found, budget=budget, readable=False)


BUDGETS: Kind[BudgetObject] = Kind(
    Resource("gpu-spawner.internal/v1", "Budget"), _Budget, _read, _salvage, binds=True
)
