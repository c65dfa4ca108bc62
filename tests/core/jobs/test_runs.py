"""How a run ends, from the statuses that a kubelet writes to the sentence that its user reads."""

from dataclasses import replace

import pytest

from gpu_spawner.core.jobs import runs
from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.model.job import Exit, Job, JobPhase, JobTemplate, Reason
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.formats.jobs import JOB_PODS
from gpu_spawner.formats.kind import micro_time

PLAIN = JobTemplate(id=1, uid="u", name="train", start_timeout=300)
REQUEUE, SPARE = replace(PLAIN, requeue=True), replace(PLAIN, spare=True)
JOB = Job(1, 1, phase=JobPhase.RELEASED, started=100)
RUNNING = {"running": {"startedAt": micro_time(100)}}


def exited(code, reason="Error", message="", at=200):
    times = {"startedAt": micro_time(100), "finishedAt": micro_time(at)}
    return {"terminated": {"exitCode": code, "reason": reason, "message": message, **times}}


def waiting(reason):
    return {"waiting": {"reason": reason}}


def pod(state, phase="Failed", deleted=None, disruption=None, **status):
    conditions = [{"type": "PodScheduled", "status": "True", "lastTransitionTime": micro_time(50)}]
    if disruption:
        conditions.append({"type": "DisruptionTarget", "status": "True", "reason": disruption})
    meta = deleted and {"deletionTimestamp": micro_time(deleted + 30)}
    own = [{"name": "notebook", "image": "torch:9", "state": state}] if state else []
    return JOB_PODS.from_json(
        {
            "metadata": {"name": "job", "deletionGracePeriodSeconds": 30, **(meta or {})},
            "spec": {"nodeName": "gpu", "containers": [{"name": "notebook"}, {"name": "a"}]},
            "status": {
                "phase": phase,
                "conditions": conditions,
                "containerStatuses": [{"name": "a", "state": RUNNING}, *own],
                **status,
            },
        }
    )


def told(pod, cause=None, node_is_lost=False):
    exit_ = runs.exit_of(pod, cause and Ending(cause), node_is_lost)
    return exit_ and words.ended(runs.ended(JOB, PLAIN, exit_, now=300), PLAIN)


ENDINGS = {
    "success": (pod(exited(0), "Succeeded"), None, "It succeeded."),
    "success beside a sidecar that runs on": (pod(exited(0), "Running"), None, "It succeeded."),
    "an exit code": (pod(exited(3)), Cause.ITEM_FAILED, "It failed with exit code 3."),
    "a signal": (pod(exited(139)), None, "exit code 139 (SIGSEGV)."),
    "the runner's last words, among an entry point's": (
        pod(exited(1, message="Executing: python3\ngpu-job: It ran out of GPU memory.\n")),
        None,
        "It failed with exit code 1. It ran out of GPU memory.",
    ),
    "out of memory": (pod(exited(137, "OOMKilled")), None, "It ran out of memory."),
    "a killed child that it got over": (pod(exited(0, "OOMKilled")), None, "It succeeded."),
    "a clean exit at the time limit": (
        pod(exited(0), "Succeeded", deleted=199),
        Cause.TIME_LIMIT,
        "It reached its time limit.",
    ),
    "an exit before the queue cleared up": (
        pod(exited(2), deleted=260),
        Cause.ITEM_DELETED,
        "exit code 2",
    ),
    "a node that stopped answering": (
        pod(RUNNING, "Running", deleted=200, disruption="DeletionByTaintManager"),
        None,
        "Its machine was lost.",
    ),
    "a node that was deleted": (
        pod(RUNNING, disruption="DeletionByPodGC"),
        Cause.ITEM_FAILED,
        "Its machine was lost.",
    ),
    "a node that shut down": (
        pod(exited(0), reason="Terminated", disruption="TerminationByKubelet"),
        None,
        "Its machine was lost.",
    ),
    "a node that rebooted": (pod(exited(255, "Unknown")), None, "Its machine was lost."),
    "a node that is short of disk": (
        pod(exited(137), reason="Evicted", disruption="TerminationByKubelet"),
        None,
        "It was stopped early.",
    ),
    "a drain": (
        pod(exited(143), deleted=190, disruption="EvictionByEvictionAPI"),
        Cause.ITEM_DELETED,
        "It was stopped early.",
    ),
    "a pod that was made again": (
        pod(exited(127, message="gpu-job: ran before\n")),
        None,
        "It was stopped early.",
    ),
    "an init container that failed": (pod(waiting("PodInitializing")), None, "could not start"),
    "a kubelet's refusal": (pod(None, reason="UnexpectedAdmissionError"), None, "could not start"),
    "an entry point that is missing": (pod(exited(128, "StartError")), None, "could not start"),
    "a pod that somebody deleted": (
        pod(exited(143), deleted=200),
        Cause.ITEM_DELETED,
        "It was removed from the cluster.",
    ),
    "a success whose pod has been collected": (None, Cause.COMPLETED, "It succeeded."),
    "a failure whose pod has been collected": (None, Cause.ITEM_FAILED, "It failed."),
}


@pytest.mark.parametrize(("pod", "cause", "sentence"), ENDINGS.values(), ids=list(ENDINGS))
def test_an_ending_is_told_in_the_users_words(pod, cause, sentence):
    assert sentence in told(pod, cause)


def test_a_job_that_a_budget_ends_says_so_and_with_requeue_waits_to_run_again():
    ending = Ending(Cause.OVER_BUDGET, detail="The budget is spent.")
    exit_ = runs.exit_of(pod(exited(0), "Succeeded", deleted=199), ending, node_is_lost=False)
    failed, again = (runs.ended(JOB, template, exit_, now=300) for template in (PLAIN, REQUEUE))
    assert (failed.phase, again.phase, again.attempt) == (JobPhase.FAILED, JobPhase.UNRELEASED, 2)
    assert words.ended(failed, PLAIN).startswith("The budget is spent. Submit it again")


def test_a_pod_that_vanished_with_its_node_is_a_lost_node():
    assert told(None, Cause.ITEM_DELETED, node_is_lost=True).startswith("Its machine was lost.")


@pytest.mark.parametrize(
    ("pod", "cause"),
    [
        (pod(RUNNING, "Running"), None),
        (pod(RUNNING, "Running", disruption="PreemptionByScheduler"), None),
        (pod(exited(143), deleted=200), None),
        (pod(RUNNING, "Running"), Cause.ITEM_FAILED),
    ],
    ids=["running", "disruption called off", "pod ahead of wrapper", "wrapper ahead of pod"],
)
def test_nothing_is_said_until_the_reason_shows(pod, cause):
    assert told(pod, cause) is None


@pytest.mark.parametrize(
    ("reason", "waited", "expected"),
    [
        ("ImagePullBackOff", 299, None),
        ("ImagePullBackOff", 301, Exit(Reason.NO_IMAGE, detail="torch:9")),
        ("InvalidImageName", 1, Exit(Reason.NO_IMAGE, detail="torch:9")),
        ("ContainerCreating", 1000, None),
        ("ContainerCreating", 1801, Exit(Reason.NOT_STARTED)),
    ],
)
def test_a_pod_that_cannot_start_gives_its_gpus_back(reason, waited, expected):
    assert runs.failed_start(pod(waiting(reason), "Pending"), PLAIN, 50 + waited) == expected


@pytest.mark.parametrize(
    ("template", "again"),
    [
        (PLAIN, set()),
        (REQUEUE, {Reason.TIME_LIMIT, Reason.OVER_BUDGET, Reason.NODE_LOST, Reason.EVICTED}),
        (SPARE, {Reason.NODE_LOST, Reason.EVICTED}),
    ],
)
def test_a_job_runs_again_only_if_its_user_agreed(template, again):
    after = {reason: runs.ended(JOB, template, Exit(reason, 1), 0) for reason in Reason}
    assert {reason for reason, job in after.items() if not job.phase.final} == again


def test_requeues_are_bounded_but_giving_way_is_not_counted():
    job, template = JOB, replace(SPARE, requeue=True)
    for _ in range(50):
        job = runs.cleared(runs.ended(job, template, Exit(Reason.EVICTED), 0))
    while not job.phase.final:
        job = runs.cleared(runs.ended(job, template, Exit(Reason.TIME_LIMIT), 0))
    assert (job.attempt, job.run) == (61, 61)
    assert "run again 10 times, which is the most" in words.ended(job, template)


@pytest.mark.parametrize(
    ("template", "limit", "left", "due"),
    [
        (REQUEUE, 3600, 301, False),
        (REQUEUE, 3600, 300, True),
        (REQUEUE, 120, 31, False),
        (REQUEUE, 120, 30, True),
        (PLAIN, 3600, 1, False),
    ],
)
def test_a_job_with_requeue_is_stopped_in_time_to_save(template, limit, left, due):
    assert runs.is_due_to_requeue(JOB, template, limit, ends_at=9000, now=9000 - left) is due


def test_a_pod_on_a_lost_node_does_not_hold_its_job_up_for_ever():
    stuck = pod(RUNNING, "Running", deleted=200)
    assert [runs.has_left(stuck, now) for now in (229, 500, 531)] == [False, False, True]
