"""One run of a job: whether it is over and why, and what then becomes of the job."""

from dataclasses import replace

from gpu_spawner.core.model.job import Exit, Job, JobPhase, JobPod, JobTemplate, Reason
from gpu_spawner.core.scheduling.endings import Cause, Ending

MOST_RESTARTS = 10
# The runner begins with this a line that it wants the job's user to read.
LAST_WORDS = "gpu-job: "
# Its whole line, when it finds that this very run has begun before.
RAN_BEFORE = "ran before"

_CHECKPOINT_TIME = 5 * 60
# A large image or a volume may be slow to come, and nobody is watching a job start.
_STARTS_WITHIN = 30 * 60
# On a node that is lost, a pod stays until an admin deletes that node.
_GIVEN_UP_AFTER = 5 * 60

_PULL_FAILS = ("ErrImagePull", "ImagePullBackOff")
_NO_SUCH_IMAGE = ("InvalidImageName", "ErrImageNeverPull")
_CANNOT_RUN = ("StartError", "ContainerCannotRun")
_NODE_LOST = {
    *("DeletionByTaintManager", "DeletionByPodGC"),  # as the reason of a disruption
    *("NodeLost", "NodeShutdown", "Shutdown", "Terminated"),  # of a pod's failure
    *("ContainerStatusUnknown", "Unknown"),  # of a container's exit, after a reboot
}
_INTERRUPTIONS = (Reason.TIME_LIMIT, Reason.OVER_BUDGET, Reason.NODE_LOST, Reason.EVICTED)


def exit_of(pod: JobPod | None, ending: Ending | None, node_is_lost: bool) -> Exit | None:
    """Return how a run has ended, or None if it goes on or the reason has yet to show.

    `pod` is as it was last seen, and `ending` is the queue's.
    """
    if pod and (found := _by_pod(pod)):
        return found
    if not ending:
        return None
    if ending.cause is Cause.TIME_LIMIT:
        return Exit(Reason.TIME_LIMIT)
    if ending.cause is Cause.OVER_BUDGET:
        return Exit(Reason.OVER_BUDGET, detail=ending.detail)
    if ending.cause.makes_way or ending.cause is Cause.EVICTED:
        return Exit(Reason.EVICTED, detail=ending.detail)
    if ending.cause not in (Cause.COMPLETED, Cause.ITEM_FAILED, Cause.ITEM_DELETED):
        return Exit(Reason.NOT_STARTED, detail=ending.detail)
    # The queue has heard of the pod's end before we have, and the pod will say more.
    if pod and not (pod.finished or pod.deleted):
        return None
    if ending.cause is Cause.COMPLETED:
        return Exit(Reason.EXITED, 0)
    if node_is_lost:
        return Exit(Reason.NODE_LOST)
    return Exit(Reason.REMOVED if ending.cause is Cause.ITEM_DELETED else Reason.EXITED)


def _by_pod(pod: JobPod) -> Exit | None:
    disruption = pod.disruption if pod.deleted or pod.finished else ""  # it may be called off
    # A command that was told to stop may exit with any code, even 0.
    was_stopped = 0 < pod.deleted <= pod.exited or (disruption and not pod.deleted)
    if pod.exit_code is not None and not (was_stopped or pod.failure):
        return _by_container(pod)
    if not _NODE_LOST.isdisjoint((disruption, pod.failure)) and pod.failure != "Evicted":
        return Exit(Reason.NODE_LOST)
    if disruption or pod.failure == "Evicted":
        return Exit(Reason.EVICTED)
    return Exit(Reason.NOT_STARTED) if pod.finished and not (pod.started or pod.deleted) else None


def _by_container(pod: JobPod) -> Exit:
    lines = (line for line in pod.exit_message.splitlines() if line.startswith(LAST_WORDS))
    words = "".join(list(lines)[-1:]).removeprefix(LAST_WORDS)
    if pod.exit_code == 0:
        return Exit(Reason.EXITED, 0)
    if pod.exit_reason == "OOMKilled":
        return Exit(Reason.OUT_OF_MEMORY, pod.exit_code)
    if pod.exit_reason in _NODE_LOST:
        return Exit(Reason.NODE_LOST)
    if pod.exit_reason in _CANNOT_RUN:
        return Exit(Reason.NOT_STARTED)
    if words == RAN_BEFORE:
        return Exit(Reason.EVICTED)
    return Exit(Reason.EXITED, pod.exit_code, words)


def lacks_image(pod: JobPod) -> bool:
    return pod.waiting in (*_PULL_FAILS, *_NO_SUCH_IMAGE)


def failed_start(pod: JobPod, template: JobTemplate, now: float) -> Exit | None:
    """Return why a pod that has its node is given up on. It holds its GPUs meanwhile."""
    if pod.started or pod.deleted or not pod.scheduled:
        return None
    waited = now - pod.scheduled
    if lacks_image(pod) and (waited > template.start_timeout or pod.waiting in _NO_SUCH_IMAGE):
        return Exit(Reason.NO_IMAGE, detail=pod.image)
    is_stuck = waited > max(template.start_timeout, _STARTS_WITHIN)
    return Exit(Reason.NOT_STARTED) if is_stuck else None


def checkpoint_time(limit: float) -> float:
    """Return how long before such a time limit a run that is to be requeued gets SIGTERM."""
    return min(_CHECKPOINT_TIME, limit / 4)


def is_due_to_requeue(
    job: Job, template: JobTemplate, limit: float, ends_at: float, now: float
) -> bool:
    """Return whether to stop a run now, so that it has time to save its work before its limit.

    A spare job has no more than its notice, or whoever wanted its room would wait for longer.
    """
    is_near = now >= ends_at - checkpoint_time(limit)
    return bool(template.requeue and not template.spare and job.started and is_near)


def ended(job: Job, template: JobTemplate, exit_: Exit, now: float) -> Job:
    """Return the job once its run has ended: over, or to be released again."""
    job = replace(job, leaving=True, exit=exit_)
    gave_way = template.spare and exit_.reason in (Reason.EVICTED, Reason.NODE_LOST)
    restarts = template.requeue and exit_.reason in _INTERRUPTIONS and job.restarts < MOST_RESTARTS
    if gave_way or restarts:
        counted = job.restarts + (not gave_way)
        return replace(withdrawn(job), attempt=job.attempt + 1, restarts=counted)
    phase = JobPhase.SUCCEEDED if exit_ == Exit(Reason.EXITED, 0) else JobPhase.FAILED
    return replace(job, phase=phase, ended=now)


def withdrawn(job: Job) -> Job:
    """Return the job taken back from the queue, to be released again."""
    return replace(job, phase=JobPhase.UNRELEASED, leaving=True, node="", started=0)


def cancelled(job: Job, by: str, now: float) -> Job:
    """Return the job cancelled. Even an unreleased one may have a wrapper that is not on record."""
    why = Exit(Reason.CANCELLED, detail=by)
    return replace(job, phase=JobPhase.CANCELLED, leaving=True, leave_by=0, ended=now, exit=why)


def has_left(pod: JobPod | None, now: float) -> bool:
    return not pod or pod.finished or 0 < pod.gone_by < now - _GIVEN_UP_AFTER


def cleared(job: Job) -> Job:
    """Return the job once nothing of its last run is left."""
    return replace(job, leaving=False, leave_by=0, run=job.run + (not job.phase.final))
