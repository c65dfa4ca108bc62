"""What became of each of a user's requests, in the words that the page, route and command share.

Users and admins read the same sentences, so none says "you". Each reader has a time zone, so the
moments in a sentence are left for the caller to write.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo

from sqlalchemy import ColumnElement, Connection, func, select

from gpu_spawner.core.messages.phrases import IN_A_LINE, duration, escaped, plural, rough_duration
from gpu_spawner.core.model.gpus import GpuModel
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.history.report import STILL_WATCHED, Period, spooled
from gpu_spawner.history.schema import (
    Actor,
    End,
    Preemptor,
    Run,
    RunKind,
    model_shares,
    run_fields,
    runs,
)

Words = tuple[str | float, ...]  # text, and the moments in it

# A prompt start takes a few seconds. Anything longer than this was a wait.
PROMPT = 10
_JOB_ID = re.compile(r"job-.+-(\d+)-\d+-[0-9a-f]{8}")
_TITLES: dict[str, str] = {
    RunKind.NOTEBOOK: "Server",
    RunKind.JOB: "Job",
    RunKind.MODEL: "Model server",
}
_OUTCOMES: dict[str, str] = {
    End.TIME_LIMIT: "time limit",
    End.OVER_BUDGET: "over budget",
    End.GAVE_UP: "gave up",
    **dict.fromkeys((End.RECLAIMED, End.RESERVED, End.EVICTED), "made way"),
}
_REASONS: dict[str, str] = {
    End.FINISHED: "It finished.",
    End.FAILED: "It failed.",
    End.TIME_LIMIT: "It was stopped because it reached its time limit{limit}.",
    End.OVER_BUDGET: "It was stopped because its budget of GPU-hours was used up.",
    End.IDLE: "It was stopped because its GPU was idle.",
    End.RECLAIMED: (
        "It was stopped to make way for {work}, which had a stronger claim to the quota."
    ),
    End.RESERVED: "It was stopped to make way for {reservation}.",
    End.MAINTENANCE: "It was stopped to make way for maintenance of its machine.",
    End.EVICTED: "The cluster took its GPUs back.",
}
_UNMET_REASONS: dict[str, str] = {
    End.REFUSED: "It was refused: it was too large, over a quota or a budget, or not allowed.",
    End.OVER_BUDGET: "It did not start, because its budget of GPU-hours was used up.",
    End.GAVE_UP: "It left the line before its turn came.",
    End.FAILED: "It failed to start.",
}
_ACTORS: dict[str, str] = {
    Actor.ADMIN: "An admin {did}.",
    Actor.CULLER: "The hub's idle culler {did}, for being inactive or too old.",
    Actor.SERVICE: "An admin's service {did}.",
}
_WORK: dict[str, str] = {
    Preemptor.NOTEBOOK: "a server",
    Preemptor.JOB: "a job",
    Preemptor.WRAPPER: "batch work",
    Preemptor.MODEL: "a model server",
    Preemptor.WORK: "other work",
}


@dataclass(frozen=True, slots=True)
class Answer:
    title: str  # such as "Job 7"
    name: str  # tells a user's servers apart; empty where the title is enough
    gpus: str  # that it had, or else asked for
    outcome: str  # in a word or two
    sentences: list[Words]

    def line(self, zone: tzinfo | None) -> str:
        """Return it all as one line of text. With no zone, times are in this process's own."""
        sentences = (
            "".join(part if isinstance(part, str) else clock(part, zone) for part in sentence)
            for sentence in self.sentences
        )
        heading = f"{self.title} {self.name}".strip()
        return escaped(f"{heading}, {self.gpus}: {' '.join(sentences)}", IN_A_LINE)


def clock(moment: float, zone: tzinfo | None = None) -> str:
    then = datetime.fromtimestamp(moment, zone).astimezone(zone)
    return f"{then:%a} {then.day} {then:%b %Y %H:%M %Z}"


def in_period(connection: Connection, period: Period, *only: ColumnElement[bool]) -> Iterator[Run]:
    """Return every request that waited or ran in the period. They may be read at leisure."""
    query = select(*run_fields(connection)).where(
        runs.c.submitted < period.until, period.end_of_run >= period.since, *only
    )
    return (Run(*fields) for fields in spooled(connection, query))


def latest(
    connection: Connection, user: str, *only: ColumnElement[bool], count: int, skip: int = 0
) -> list[Run]:
    """Return some of a user's requests: those that go on, and then those that ended last."""
    order = func.coalesce(runs.c.ended, END_OF_TIME).desc(), runs.c.submitted.desc(), runs.c.id
    query = select(*run_fields(connection)).where(runs.c.user == user, *only).order_by(*order)
    return [Run(**row) for row in connection.execute(query.limit(count).offset(skip)).mappings()]


def answer(run: Run, now: float, *, for_admin: bool) -> Answer:
    """Return what became of a request.

    Only an admin is told the name of another team or of a reservation, which may be a person's.
    """
    title, name = _TITLES.get(run.kind, "Batch work"), run.name.rpartition("/")[2]
    if run.kind == RunKind.JOB and (found := _JOB_ID.fullmatch(name)):
        title, name = f"{title} {found[1]}", ""
    if run.ended is not None:
        outcome = _OUTCOMES.get(run.ending, run.ending)
        sentences = [_times(run, run.ended), *_ending(run, for_admin)]
    elif run.last_seen > now - STILL_WATCHED:
        outcome = "waiting" if run.started is None else "running"
        sentences = [(f"It has been {outcome} since ", run.started or run.submitted, _waited(run))]
    else:
        outcome = End.UNKNOWN
        sentences = [_times(run, run.last_seen), ("Nothing has been recorded of it since then.",)]
    return Answer(title, name, _gpus(run), outcome, sentences)


def _gpus(run: Run) -> str:
    ids, joint = (
        (model_shares(run.model), " and ") if run.model else (run.models.split("|"), " or ")
    )
    # Where no node names its model, the history has the resource, which means nothing to a user.
    names = (one.rpartition(":")[2] for one in ids)
    models = joint.join(GpuModel(name=name).title for name in names if name and "/" not in name)
    count = plural(run.gpus, "spare GPU" if run.spare else "GPU")
    return f"{count} ({models})" if models else count


def _times(run: Run, end: float) -> Words:
    until = " to about " if run.estimated else " to "
    if run.started is not None:
        length = rough_duration(end - run.started)
        return f"It ran for {length}, from ", run.started, until, end, _waited(run)
    if (waited := end - run.submitted) < PROMPT:
        return "It was asked for at ", run.submitted, "."
    return f"It waited for {rough_duration(waited)}, from ", run.submitted, until, end, "."


def _waited(run: Run) -> str:
    wait = (run.started or 0) - run.submitted
    return f", after a wait of {rough_duration(wait)}." if wait >= PROMPT else "."


def _ending(run: Run, for_admin: bool) -> Iterator[Words]:
    yield (_reason(run, for_admin),)
    if run.warned:
        yield "A warning was given at ", run.warned, "."


def _reason(run: Run, for_admin: bool) -> str:
    if actor := _ACTORS.get(run.stopped_by):
        return actor.format(did="took it out of the line" if run.started is None else "stopped it")
    if run.ending == End.UNKNOWN:
        return "It ended while the hub was not watching, so the reason is not known."
    if run.started is None:
        return _UNMET_REASONS.get(run.ending, "It never started.")
    if run.ending == End.STOPPED:
        return "It was cancelled." if run.kind == RunKind.JOB else "It was stopped on request."
    name, work = run.made_way_for_name, _WORK.get(run.made_way_for, "other work")
    if name:
        other = f"team {name}" if for_admin else "another team"
        work += f" of {'the same team' if name == run.team else other}"
    if run.ending == End.EVICTED and (run.spare or run.made_way_for in _WORK):
        return f"It was {'using spare room, and was ' * run.spare}stopped to make way for {work}."
    if run.ending == End.IDLE and run.made_way_for:
        return f"Its GPU was idle, so it was stopped to make way for {work}."
    return _REASONS.get(run.ending, "It ended.").format(
        limit=f" of {duration(run.time_limit)}" if run.time_limit else "",
        work=work,
        reservation=f'the reservation "{name}"' if name and for_admin else "a reservation",
    )
