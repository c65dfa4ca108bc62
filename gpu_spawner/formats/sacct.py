"""Slurm's record of past jobs, as `sacct -P` prints it, read as runs for `replay`.

The formats are those of sacct(1), and of `print.c` and `parse_time.c` in Slurm 25.11.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.scheduling.replay import Run
from gpu_spawner.formats.kind import MAX_REPLICAS, FormatError
from gpu_spawner.formats.times import DateColumn, parse_seconds

T = TypeVar("T")
_Job = Mapping[str, str]  # its cells, by their columns in lower case

COMMAND = (
    "TZ=UTC SLURM_TIME_FORMAT=standard sacct -a -X -D -P -S now-30days "
    "-o JobID,User,Account,Submit,Eligible,Elapsed,State,AllocTRES,ReqTRES"
)
# One column of each group is needed. Without an id, a step is known by its having no user.
_NEEDED = (
    ("JobID", "JobIDRaw", "User"),
    ("Submit", "Eligible"),
    ("Elapsed", "ElapsedRaw", "Start End"),
    ("AllocTRES", "ReqTRES"),
)
_NO_TIME = ("Unknown", "None")
_TRES = re.compile(r"([^=,]+)=(\d{1,18}(?:\.\d+)?)([KMGTP]?)")
_UNUSED_TRES = re.compile(r"(?!(cpu|mem|node|gres/gpu)[:=])[^=]+=\d+")
_GPU = "gres/gpu"


def is_header(columns: Collection[str]) -> bool:
    return not {"jobid", "jobidraw", "alloctres", "reqtres"}.isdisjoint(columns)


def read_jobs(
    columns: Sequence[str], rows: Iterable[tuple[int, list[str]]]
) -> tuple[list[Run], list[str]]:
    """Return a run for each job that held GPUs, and notes on the others.

    A run's `models` are Slurm's types of GPU, which each site names as it likes.
    """
    for group in _NEEDED:
        if not any({*one.lower().split()} <= {*columns} for one in group):
            raise FormatError(f"Slurm's output has no column {group[0]}. Export it with: {COMMAND}")
    jobs: dict[object, tuple[int, _Job]] = {}
    for number, cells in rows:
        job = _job(number, columns, cells)
        if "." not in _id(job) and (_id(job) or job.get("user")):
            # A job that spans two months is in both of their exports. One that was queued again
            # has a new time of submission.
            jobs[job.get("cluster"), _id(job) or number, job.get("submit")] = number, job
    dates = DateColumn(job.get("submit", "") for _, job in jobs.values())
    runs, others = [], Counter[str]()
    for number, job in jobs.values():
        if not (run := _run(number, job, dates)):
            others["left out, having never started"] += 1
        elif not run.gpus:
            others[f"left out, having no {_GPU}"] += 1
        else:
            runs.append(run)
            if job.get("state") in ("RUNNING", "SUSPENDED") or job.get("end") in _NO_TIME:
                others["still running, and so counted for too short a time"] += 1
    notes = [f"{plural(count, 'job')} {what}." for what, count in others.items()]
    if others and not runs:
        notes.append(f"Slurm records GPUs only if its AccountingStorageTRES has {_GPU}.")
    return runs, notes


def _job(number: int, columns: Sequence[str], cells: list[str]) -> _Job:
    # sacct quotes nothing, and a job's name may contain the delimiter.
    if (extra := len(cells) - len(columns)) > 0 and "jobname" in columns:
        at = columns.index("jobname")
        cells[at : at + extra + 1] = ["|".join(cells[at : at + extra + 1])]
    if len(cells) != len(columns):
        raise FormatError(
            f"row {number}: it has {plural(len(cells), 'cell')}, and the header has "
            f"{len(columns)}. Export Slurm's jobs with: {COMMAND}"
        )
    return dict(zip(columns, cells, strict=True))


def _id(job: _Job) -> str:
    return job.get("jobid") or job.get("jobidraw", "")


def _run(number: int, job: _Job, dates: DateColumn) -> Run | None:
    """Return the job as a run, or None if it never started."""

    def read(parse: Callable[[str], T], *columns: str) -> T:
        column = next((one for one in columns if one in job), columns[0])
        try:
            return parse(job.get(column, ""))
        except ValueError:
            raise FormatError(
                f'row {number}, column {column}: "{job[column][:60]}" is not as sacct prints it. '
                f"Export Slurm's jobs with: {COMMAND}"
            ) from None

    def moment(text: str) -> float:
        return parse_seconds(text) if text.isdecimal() else dates.seconds(text)

    if job.get("start") in _NO_TIME or job.get("alloctres") == "":
        return None
    if "elapsed" in job or "elapsedraw" in job:
        duration = read(_elapsed, "elapsedraw", "elapsed")
    else:
        start = read(moment, "start")
        duration = 0 if job["end"] in _NO_TIME else read(moment, "end") - start
    if duration <= 0 and not job.get("alloctres"):
        return None
    held = read(_amounts, "alloctres", "reqtres")
    gpus = int(held.get(_GPU) or sum(_typed(held).values()))
    # A job that was held, or that depended on another, joined the line only when it was eligible.
    joined = ("submit", "eligible") if job.get("eligible") in _NO_TIME else ("eligible", "submit")
    return Run(
        name=job.get("jobname") or _id(job) or f"row {number}",
        submitted=read(moment, *joined),
        duration=max(0, duration),
        gpus=gpus,
        user=job.get("user", ""),
        team=job.get("account", ""),
        # AllocTRES has the type that a job was given, even if any would have done.
        models=tuple(_typed(read(_amounts, "reqtres"))),
        cpu=round(held.get("cpu", 0) * 1000),
        memory=round(held.get("mem", 0)),
        pods=max(1, min(int(held.get("node", 1)), gpus, MAX_REPLICAS)),
    )


def _elapsed(text: str) -> float:
    return parse_seconds(f"00:{text}" if re.fullmatch(r"\d\d:\d\d", text) else text)


def _amounts(text: str) -> dict[str, float]:
    """Return the amounts in a list such as `cpu=8,gres/gpu=4,mem=64G`. Units are binary."""
    found = {}
    # Others, such as energy, may hold Slurm's number for "no value".
    for entry in (one for one in text.split(",") if one and not _UNUSED_TRES.fullmatch(one)):
        if not (match := _TRES.fullmatch(entry)):
            raise ValueError(entry)
        unit = match[3] or ("M" if match[1] == "mem" else " ")
        found[match[1]] = float(match[2]) * 1024 ** " KMGTP".index(unit)
    return found


def _typed(amounts: Mapping[str, float]) -> dict[str, float]:
    """Return the GPUs by type. These are among the `gres/gpu`, and not beside them."""
    parts = ((*name.partition(":"), count) for name, count in amounts.items())
    return {kind: count for resource, _, kind, count in parts if resource == _GPU and kind}
