"""What the `gpu` command prints, made from the hub's JSON. Times are seconds since the epoch."""

from __future__ import annotations

import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Dict

Json = Dict[str, Any]

NO_JOBS = "You have no job that waits or runs."
_HEADINGS = ("ID", "NAME", "STATE", "GPUS", "USE", "TIME", "")
# An array's jobs that are in one state share a row once there are more than this.
_ONE_BY_ONE = 5
_ENDED_SHOWN = 10
_WIDEST = 24


def tell(message: str) -> None:
    """Print a remark where it cannot get into a log or into JSON."""
    print(safe(message), file=sys.stderr, flush=True)


def safe(text: str) -> str:
    """Return text with escapes in place of whatever could move the cursor or reorder a line."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def has_ended(job: Json) -> bool:
    return job["state"] not in ("waiting", "running")


def ranges(ids: Iterable[int]) -> str:
    """Return ids as the command and the hub take them, such as "1-3,7"."""
    spans: list[list[int]] = []
    for id_ in sorted(ids):
        if spans and spans[-1][1] == id_ - 1:
            spans[-1][1] = id_
        else:
            spans.append([id_, id_])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def named(ids: Sequence[int]) -> str:
    return f"job {ids[0]}" if len(ids) == 1 else f"jobs {_cut(ranges(ids))}"


def length(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes < 1:
        return f"{max(0, int(seconds))} s"
    units = {"d": minutes // 1440, "h": minutes // 60 % 24, "min": minutes % 60}
    shown = list(units.items())[:2] if units["d"] else units.items()
    return " ".join(f"{count} {unit}" for unit, count in shown if count)


def no_such(ids: Sequence[int]) -> str:
    return f"You have no {named(ids)}."


def summary(jobs: Sequence[Json], now: float) -> str:
    """Return a line that says what these jobs are doing, or how they ended."""
    if len(jobs) != 1:
        ids = [job["id"] for job in jobs]
        return f"{named(ids).capitalize()}: {counts(jobs)}." if jobs else NO_JOBS
    return safe(f"Job {jobs[0]['id']}, {_name(jobs[0])}: {_message(jobs[0], now)}")


def submitted(jobs: Sequence[Json], now: float) -> list[str]:
    first = jobs[0]
    lines = [f"Submitted {named([job['id'] for job in jobs])}."] if jobs[1:] else []
    lines += [summary([first], now), safe(f"Log: ~/{first['log']} (gpu logs -f {first['id']})")]
    return lines + ([safe(f"Notebook: ~/{first['output']}")] if first["output"] else [])


def counts(jobs: Iterable[Json]) -> str:
    return ", ".join(f"{n} {state}" for state, n in Counter(job["state"] for job in jobs).items())


def overview(jobs: Sequence[Json], now: float) -> list[str]:
    """Return a table of the submissions that are under way, and of those that ended last."""
    going_on = {_submission(job) for job in jobs if not has_ended(job)}
    ended = sorted((job for job in jobs if _submission(job) not in going_on), key=_ended_at)
    latest = list(dict.fromkeys(map(_submission, reversed(ended))))[:_ENDED_SHOWN]
    wanted = going_on.union(latest)
    shown = [job for job in jobs if _submission(job) in wanted]
    lines = table(_grouped(shown), now)
    if hidden := len(jobs) - len(shown):
        lines.append(f"{hidden} more ended earlier. To list every job: gpu jobs --all")
    return lines


def table(groups: Iterable[Sequence[Json]], now: float) -> list[str]:
    """Return a row for each group of jobs, under headings."""
    rows = [_HEADINGS, *(_row(group, now) for group in groups)]
    widths = [max(map(_width, column)) for column in zip(*rows)]
    padded = (
        (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths)) for row in rows
    )
    return ["  ".join(cells).rstrip() for cells in padded]


def status(server: Json, jobs: Sequence[Json], now: float) -> list[str]:
    """`jobs` are those that wait or run."""
    lines, facts = [server["message"], *server["notices"]], []
    if gpus := server["gpus"]:
        facts.append(f"{gpus['count']} x {gpus['model'] or 'GPU'}")
    elif not server["place"]:
        lines[0] += " It has no GPU."
    if use := server["use"]:
        facts.append(f"{use['busy']:.0%} busy")
        if use["memory_used"] is not None and use["memory_total"]:
            facts.append(
                f"{use['memory_used'] / 2**30:.1f} of {use['memory_total'] / 2**30:.0f} GB"
            )
    if warning := server["warning"]:
        facts.append(f"stops in {length(warning['at'] - now)}")
    elif server["ends_at"]:
        facts.append(f"{length(server['ends_at'] - now)} left")
    lines += [", ".join(facts)] if facts else []
    lines += [_message(server["place"], now)] if server["place"] else []
    lines += [budget["message"] for budget in server["budgets"]]
    lines = [safe(line) for line in lines]
    if not jobs:
        return lines + ([NO_JOBS] if server["runs_jobs"] else [])
    held = sum(job["gpus"] for job in jobs if job["state"] == "running")
    summary = f"Your jobs hold {held} GPU{'' if held == 1 else 's'}: {counts(jobs)}."
    return [*lines, "", summary, *overview(jobs, now)]


def _submission(job: Json) -> int:
    return int(job["array"] or job["id"])


def _ended_at(job: Json) -> float:
    return float(job["ended"] or 0)


def _grouped(jobs: Iterable[Json]) -> list[list[Json]]:
    """A job that has a place in line keeps its own row, since that says when its array moves."""
    alike = defaultdict(list)
    for job in jobs:
        alike[_submission(job), job["state"], job["position"]].append(job)
    groups = [group for group in alike.values() if len(group) > _ONE_BY_ONE]
    groups += [[job] for group in alike.values() if len(group) <= _ONE_BY_ONE for job in group]
    return sorted(groups, key=lambda group: group[0]["id"])


def _row(group: Sequence[Json], now: float) -> tuple[str, ...]:
    first = group[0]
    name, state, when, message = _name(first), first["state"], _time(first, now), ""
    if group[1:]:
        name, state, when = _cut(safe(first["name"])), f"{len(group)} {state}", ""
        [(message, times)] = Counter(job["message"] for job in group).most_common(1)
        message = f"{'Each' if times == len(group) else f'{times} of them'}: {message}"
    busy = [job["use"]["busy"] for job in group if job["use"]]
    return (
        _cut(ranges(job["id"] for job in group)),
        name,
        state,
        f"{first['gpus']}{' spare' if first['spare'] else ''}",
        f"{sum(busy) / len(busy):.0%}" if busy else "",
        when,
        safe(message or _message(first, now)),
    )


def _name(job: Json) -> str:
    return _cut(safe(job["name"])) + ("" if job["index"] is None else f"[{job['index']}]")


def _time(job: Json, now: float) -> str:
    if has_ended(job):
        took = f"took {length(job['ended'] - job['started'])}, " if job["started"] else ""
        return f"{took}{length(now - job['ended'])} ago"
    if job["state"] == "waiting":
        return length(now - job["submitted"])
    left = f", {length(job['ends_at'] - now)} left" if job["ends_at"] else ""
    return length(now - (job["started"] or now)) + left


def _message(waiter: Json, now: float) -> str:
    """Return the hub's sentences for a job or a server's place, and its estimate if it has one."""
    if not waiter["starts_by"]:
        return str(waiter["message"])
    how_surely = "is expected to start in about" if waiter["expected"] else "starts within"
    return f"{waiter['message']} It {how_surely} {length(max(60, waiter['starts_by'] - now + 59))}."


def _cut(text: str) -> str:
    if len(text) <= _WIDEST:
        return text
    # A list of ids is cut after a comma, so that no part of a number is taken for an id.
    return f"{text[: text.rfind(',', 0, _WIDEST - 3) + 1 or _WIDEST - 3]}..."


def _width(text: str) -> int:
    columns = (unicodedata.east_asian_width(one) for one in text if not unicodedata.combining(one))
    return len(text) if text.isascii() else sum(2 if kind in "WF" else 1 for kind in columns)
