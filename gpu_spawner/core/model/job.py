"""A user's background jobs. These records are stored, so their field names are a format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum

MOST_JOBS = 10_000
# Ended jobs leave the list once they are this old, or once this many later ones have ended.
_KEPT_FOR = 30 * 86400
_KEPT_ENDED = 1000


class JobPhase(StrEnum):
    UNRELEASED = "unreleased"  # the hub has yet to submit it to the queue
    RELEASED = "released"  # it has a wrapper, which waits or runs
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self not in (JobPhase.UNRELEASED, JobPhase.RELEASED)


class Reason(StrEnum):
    """Why a run of a job ended, or why the job never ran."""

    EXITED = "exited"
    OUT_OF_MEMORY = "out-of-memory"
    TIME_LIMIT = "time-limit"
    OVER_BUDGET = "over-budget"
    NODE_LOST = "node-lost"
    EVICTED = "evicted"
    NO_IMAGE = "no-image"
    NOT_STARTED = "not-started"
    REMOVED = "removed"  # somebody deleted its pod or its wrapper
    CANCELLED = "cancelled"
    DEPENDENCY = "dependency"  # a job that it was to follow did not succeed


@dataclass(frozen=True, slots=True)
class Exit:
    reason: Reason
    code: int | None = None
    detail: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class JobTemplate:
    """What the jobs of one submission share. Their pod and their command are in a Secret."""

    id: int  # that of its first job
    uid: str
    name: str
    server: str = ""  # the one whose pod was copied
    namespace: str = ""
    submitted: float = 0
    notebook: bool = False
    gpus: int = 0
    shape: str = ""  # the same for jobs that would wait for the same room
    spare: bool = False
    requeue: bool = False
    after: tuple[int, ...] = ()
    at_once: int = 0  # the most of its jobs that may be released together, if that is limited
    team: str = ""
    gpu_models: tuple[str, ...] = ()
    gpu_memory: int = 0  # MiB
    duration: int = 0
    # The spawner's traits, as the site's hooks left them for this user.
    priority: int = 0
    user_cap: int = 0
    start_timeout: int = 0
    has_secret: bool = True
    digest: str = ""  # of the pod in that Secret


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    template: int
    index: int | None = None  # in its array
    phase: JobPhase = JobPhase.UNRELEASED
    run: int = 1  # part of its wrapper's name, so that no two runs share one
    attempt: int = 1
    restarts: int = 0  # those that count towards the bound on them
    leaving: bool = False  # its run is over, and its wrapper or its pod may still be there
    leave_by: float = 0  # when that pod is killed, if it gets longer than its grace period
    node: str = ""
    started: float = 0
    ended: float = 0
    exit: Exit | None = None  # of its latest run that is over


@dataclass(frozen=True, slots=True)
class JobList:
    """One user's jobs, in the order of their ids."""

    user: str
    since: float  # a user who was created later is somebody else of the same name
    next_id: int = 1
    templates: Mapping[int, JobTemplate] = field(default_factory=dict)
    jobs: Mapping[int, Job] = field(default_factory=dict)

    def in_phase(self, phase: JobPhase) -> list[Job]:
        return [job for job in self.jobs.values() if job.phase is phase]

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs.values() if not job.phase.final]

    @property
    def open_templates(self) -> list[JobTemplate]:
        """Those that have a job still to end, or anything left in the cluster."""
        return [template for template in self.templates.values() if template.has_secret]

    def template_of(self, job: Job) -> JobTemplate:
        return self.templates[job.template]

    def with_jobs(self, changed: Iterable[Job]) -> "JobList":
        by_id = {job.id: job for job in changed if job != self.jobs.get(job.id)}
        return replace(self, jobs={**self.jobs, **by_id}) if by_id else self

    def with_template(self, template: JobTemplate) -> "JobList":
        return replace(self, templates={**self.templates, template.id: template})

    def with_submission(self, template: JobTemplate, indexes: Iterable[int | None]) -> "JobList":
        """Add a job for each index, and make room by forgetting old jobs."""
        made = [Job(id_, template.id, index) for id_, index in enumerate(indexes, template.id)]
        grown = self.with_template(template).with_jobs(made)
        return replace(grown._pruned(template.submitted), next_id=template.id + len(made))

    def _pruned(self, now: float) -> "JobList":
        awaited = {id_ for template in self.open_templates for id_ in template.after}
        ended = [job for job in self.jobs.values() if job.phase.final and not job.leaving]
        ended.sort(key=lambda job: (job.ended, job.id), reverse=True)
        old = {
            job.id
            for later, job in enumerate(ended)
            if (later >= _KEPT_ENDED or job.ended < now - _KEPT_FOR) and job.id not in awaited
        }
        jobs = {id_: job for id_, job in self.jobs.items() if id_ not in old}
        used = {job.template for job in jobs.values()}
        kept = {id_: one for id_, one in self.templates.items() if id_ in used or one.has_secret}
        return replace(self, jobs=jobs, templates=kept)


@dataclass(frozen=True, slots=True, kw_only=True)
class JobPod:
    """What Kubernetes says of the pod of one run. The job itself is its first container."""

    key: str = ""
    user: str = ""
    uid: str = ""
    image: str = ""
    node: str = ""
    scheduled: float = 0
    started: float = 0
    waiting: str = ""  # the kubelet's reason, while a container has not started
    exit_code: int | None = None
    exit_reason: str = ""
    exit_message: str = ""  # the last lines that a container which failed has printed
    exited: float = 0
    finished: bool = False  # none of its containers runs or will run
    failure: str = ""  # the reason in the pod's own status
    disruption: str = ""  # the reason of its condition DisruptionTarget
    deleted: float = 0  # when its deletion was asked for
    gone_by: float = 0
