"""What users are told of their background jobs."""

import re
from collections import Counter
from collections.abc import Sequence

from gpu_spawner.core.jobs.release import Hold
from gpu_spawner.core.jobs.runs import MOST_RESTARTS
from gpu_spawner.core.messages.phrases import ordinal, plural
from gpu_spawner.core.model.job import Exit, Job, JobPhase, JobTemplate, Reason

OFF = "Background jobs are turned off here. Ask your hub's admin to set max_jobs_per_user."
NO_QUEUE = "Jobs need a queue, and this hub has none. Tell your hub's admin."
NO_SPARE = 'This cluster\'s queue has no spare jobs. Leave out "spare".'
UNREACHABLE = "The cluster is not answering, so nothing was changed. Try again in a moment."
UNSEEN = "The cluster is not answering, so this may be out of date."
STILL_REMOVING = (
    "The jobs of an earlier user of this name are being removed. Try again in a moment."
)
JOINING = "It is joining the line."
STARTING = "It is starting."
PULL_FAILS = "Its image cannot be pulled so far. Its machine is trying again."
LOST_TEMPLATE = "What it was to run has been changed or deleted in the cluster. Submit it again."
STOP_SERVER = "Stop my server and run it"
STOP_SERVER_CONFIRM = "Stop your server? Its kernels lose their variables. Your saved files stay."
NOT_WAITING_FOR_SERVER = "This job is not waiting for your server to stop."
BY_USER_DELETION = "the deletion of its user"

_SERVER = re.compile(r"\b([Tt]his|[Yy]our|a|smaller|kind of) server\b")
_SIGNALS = {2: "SIGINT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}


def reworded(sentence: str) -> str:
    """Return a sentence that was made for a server, as it reads for a job."""
    return _SERVER.sub(r"\1 job", sentence).replace("Start without", "Run it without")


def too_many(asked: int, unfinished: int, most: int) -> str:
    have = f", and you have {unfinished} already" if unfinished else ""
    fix = "Wait for some to end, or cancel them" if asked <= most else "Use a smaller array"
    return (
        f"That is {plural(asked, 'job')}, but each user may have {most} that wait or run{have}. "
        f"{fix}."
    )


def no_such_job(id_: int) -> str:
    return f"You have no job {id_}."


def cannot_follow(id_: int, job: Job | None) -> str:
    why = f"job {id_} did not succeed" if job else f"you have no job {id_}"
    return f'The field "after" cannot be met: {why}. Leave that one out.'


def not_built(why: str) -> str:
    return f"The hub could not prepare your job, so nothing was queued: {why[:300]}"


def not_stored(advice: str) -> str:
    return f"The hub cannot keep your jobs in the cluster. Tell your hub's admin: {advice}"


def not_taken(why: str) -> str:
    return f"The queue has not taken it so far. If this lasts, tell your hub's admin: {why}"


def held(hold: Hold, template: JobTemplate, awaited: Sequence[Job]) -> str:
    match hold:
        case Hold.LAST_RUN:
            return "Waiting for its last run to stop."
        case Hold.AFTER if awaited:
            more = f" and {len(awaited) - 1} more" if awaited[1:] else ""
            return f"Waiting for job {awaited[0].id}{more} to succeed."
        case Hold.ARRAY_LIMIT:
            return f"Waiting for its turn: its array runs {template.at_once} at a time."
        case Hold.USER_CAP:
            return (
                f"Waiting for your other work to end: your servers and jobs may have "
                f"{plural(template.user_cap, 'GPU')} in all."
            )
    return "Waiting behind your earlier jobs."


def waits_for_volume(holder: str, exclusive: bool) -> str:
    """`holder` is such as "your server" or "your job 7"."""
    why = (
        "only one of them at a time can use your home folder"
        if exclusive
        else "your home folder is attached to its machine, which cannot run this job"
    )
    return f"Waiting for {holder} to stop: {why}."


def in_line(position: int) -> str:
    return f"It is {ordinal(position)} in line."


def running(job: Job, template: JobTemplate) -> str:
    gpus = plural(template.gpus, "spare GPU" if template.spare else "GPU")
    again = f", for the {ordinal(job.attempt)} time" if job.attempt > 1 else ""
    return f"It is running with {gpus if template.gpus else 'no GPU'}{again}."


def on_notice(why: str) -> str:
    return f"It is about to be stopped. {why}"


def stopped_for(id_: int) -> str:
    return f"You stopped it so that job {id_} could run."


def requeued(exit_: Exit, template: JobTemplate) -> str:
    return f"{_cause(exit_, template)} It will run again."


def ended(job: Job, template: JobTemplate) -> str:
    assert job.exit, "a job that has ended has an exit"
    fixes = {
        Reason.OUT_OF_MEMORY: "Use less, or choose a profile that has more.",
        Reason.TIME_LIMIT: "Ask for more time, or have it save checkpoints and use requeue.",
        Reason.OVER_BUDGET: "Submit it again, and it waits until there are more.",
        Reason.NODE_LOST: "Submit it again.",
        Reason.EVICTED: "Submit it again.",
        Reason.NO_IMAGE: "Choose another, or tell your hub's admin.",
    }
    fix = fixes.get(job.exit.reason, "")
    if job.restarts >= MOST_RESTARTS and job.phase is JobPhase.FAILED:
        fix = f"It has been run again {MOST_RESTARTS} times, which is the most. Submit it again."
    return f"{_cause(job.exit, template)} {fix}".strip()


def _cause(exit_: Exit, template: JobTemplate) -> str:
    match exit_:
        case Exit(Reason.EXITED, 0):
            return "It succeeded."
        case Exit(Reason.EXITED, None):
            return "It failed. Its log may say why."
        case Exit(Reason.EXITED, int(code), detail):
            signal = f" ({name})" if (name := _SIGNALS.get(code - 128)) else ""
            return f"It failed with exit code {code}{signal}. {detail}".strip()
        case Exit(Reason.EVICTED) if template.spare:
            return "Other work needed its room."
        case Exit(Reason.EVICTED, _, detail):
            return f"It was stopped early. {detail or 'The cluster took its room back.'}"
        case Exit(Reason.OVER_BUDGET, _, detail):
            return detail
        case Exit(Reason.NO_IMAGE, _, image):
            return f"Its image {image} cannot be pulled."
        case Exit(Reason.NOT_STARTED, _, detail):
            return f"It could not start. {detail or 'If that happens again, tell your admin.'}"
        case Exit(Reason.CANCELLED, _, by):
            return f"It was cancelled by {by}." if by else "You cancelled it."
        case Exit(Reason.DEPENDENCY, _, other):
            return f"It did not run, because job {other} did not succeed."
    return {
        Reason.OUT_OF_MEMORY: "It ran out of memory.",
        Reason.TIME_LIMIT: "It reached its time limit.",
        Reason.NODE_LOST: "Its machine was lost.",
        Reason.REMOVED: "It was removed from the cluster.",
    }[exit_.reason]


def notification(jobs: Sequence[Job], template: JobTemplate) -> tuple[str, str]:
    """Return a title and a sentence for the end of one submission's jobs."""
    first, last = jobs[0], jobs[-1]
    if first.index is None:
        outcome = "was cancelled" if first.phase is JobPhase.CANCELLED else f"has {first.phase}"
        return f"Your job {outcome}", f"Job {first.id}, {template.name}: {ended(first, template)}"
    counts = ", ".join(f"{n} {phase}" for phase, n in Counter(job.phase for job in jobs).items())
    return "Your jobs have ended", f"Jobs {first.id} to {last.id}, {template.name}: {counts}."
