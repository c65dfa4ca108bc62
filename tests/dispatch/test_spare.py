"""Spare work makes way at once, for anybody who is really there."""

from dataclasses import replace

import pytest

from gpu_spawner.formats.k8s.pod import SPARE_ANNOTATION
from tests.simulation.scenario import DAY, HOUR, MINUTE, Machine, Window, Work
from tests.simulation.world import GRACE
from tests.support.dispatcher import reaches, status
from tests.support.manifests import pod, wrapper
from tests.support.stepped import Stepped
from tests.support.waiting import eventually

JOB = Work(spare=True, runs=DAY)
ONE_GPU = Machine("T4", 1)


@pytest.mark.parametrize("kind", ["server", "meanwhile"])
def test_it_is_not_evicted_for_a_user_who_never_answers(kind):
    world = Stepped(ONE_GPU, work=(JOB, Work(at=MINUTE, kind=kind, answers_after=None)))
    assert (world.until(5 * HOUR).running, world.stops) == (["w0"], [])


@pytest.mark.parametrize("kind", ["batch", "server", "meanwhile"])
def test_one_job_goes_with_no_notice_but_its_grace_period_and_runs_again(kind):
    world = Stepped(ONE_GPU, ONE_GPU, work=(JOB, JOB, Work(at=MINUTE, kind=kind)))
    assert "w2" in world.until(MINUTE + GRACE + 20).running
    assert ([one.reason for one in world.stops], world.notices) == (["preempted"], [])
    assert world.until(2 * HOUR).running == ["w0", "w1"]


def test_a_user_who_is_still_deciding_does_not_keep_it_from_leaving_for_another():
    undecided = Work(at=MINUTE, kind="meanwhile", answers_after=None)
    work = Work(spare=True, gpus=2, runs=DAY), undecided, Work(at=2 * MINUTE)
    assert Stepped(Machine("T4", 2), work=work).until(2 * MINUTE + GRACE + 5).running == ["w2"]


def test_a_submitter_who_answers_late_is_asked_only_once():
    late = Work(at=MINUTE, kind="server", answers_after=4 * MINUTE)
    world = Stepped(ONE_GPU, work=(JOB, late)).until(30 * MINUTE)
    assert (world.running, len(world.stops)) == (["w1"], 1)


@pytest.mark.parametrize(
    ("volume", "gpus", "runs"),
    [("disk", 2, ["w0", "w1"]), ("disk", 1, ["w1"]), ("solo", 2, ["w1"])],
)
def test_it_gives_up_a_volume_unless_the_two_can_share_its_node(volume, gpus, runs):
    job, server = Work(spare=True, runs=DAY, volume=volume), Work(at=MINUTE, volume=volume)
    world = Stepped(Machine("T4", gpus), Machine("T4", gpus), work=(job, server))
    assert world.until(3 * MINUTE).running == runs


def test_it_does_not_join_a_holder_that_is_leaving_for_its_users_server():
    job = Work(spare=True, runs=DAY, volume="disk")
    server = Work(at=MINUTE, gpus=4, kind="server", volume="disk")
    work = job, server, replace(job, at=70), replace(job, at=70)
    world = Stepped(Machine("T4", 2), Machine("T4", 4), work=work).until(5 * MINUTE)
    assert (world.running, len(world.stops)) == (["w1"], 1)


@pytest.mark.parametrize("busy_for", [1, 2 * HOUR])
def test_an_array_does_not_keep_a_volume_from_earlier_work_for_ever(busy_for):
    other = Work(gpus=4, model="A100", runs=busy_for)
    server = Work(at=MINUTE, gpus=4, kind="server", volume="disk", runs=DAY)
    array = (Work(at=n * 5 * MINUTE, model="T4", volume="disk", runs=700) for n in range(30))
    world = Stepped(Machine("T4", 2), Machine("A100", 4), work=(other, server, *array))
    assert world.until(2 * HOUR + 10 * MINUTE).running == ["w1"]


def test_a_user_is_told_that_spare_work_is_leaving():
    world = Stepped(ONE_GPU, work=(JOB, Work(at=MINUTE, kind="server"))).until(MINUTE + 10)
    assert world["w1"].status.reason == "spare-leaving"
    assert "A job that was using spare room is stopping." in world["w1"].status.notice


def test_it_runs_up_to_a_reservation_and_leaves_for_its_team():
    world = Stepped(ONE_GPU, work=(JOB,), windows=(Window(HOUR),))
    assert world.until(HOUR - 1).running == ["w0"]
    assert world.until(HOUR + GRACE + 5).running == ["student-r0-0"]


@pytest.mark.parametrize(("spare", "edit", "runs"), [(True, "-", "w1"), (False, "true", "w0")])
def test_an_edit_after_admission_changes_nothing(spare, edit, runs):
    world = Stepped(ONE_GPU, work=(Work(spare=spare, runs=DAY), Work(at=2 * MINUTE)))
    world.until(MINUTE)["w0"].annotate({SPARE_ANNOTATION: edit})
    assert world.until(5 * MINUTE).running == [runs]


def test_with_a_real_dispatcher_and_scheduler(cluster, start_dispatcher):
    def job_runs():
        found = cluster.get("Pod", "job")
        is_current = found and "deletionTimestamp" not in found["metadata"]
        return is_current and found["status"]["phase"] == "Running"

    cluster.add_node("gpu", gpus=2)
    start_dispatcher().says("Dispatching")
    slow = pod("job", 2, terminationGracePeriodSeconds=3600)
    cluster.create(wrapper("job", slow, annotations={SPARE_ANNOTATION: "true"}))
    reaches(cluster, "job", running=1)
    assert cluster.get("Pod", "job")["spec"]["terminationGracePeriodSeconds"] == 30

    cluster.create(wrapper("queued"))
    reaches(cluster, "queued", running=1)
    assert status(cluster, "job")["numberOfRequeueings"] == 1
    cluster.delete("AppWrapper", "queued")
    eventually(job_runs)

    cluster.create(pod("unqueued", 1))
    eventually(lambda: cluster.get("Pod", "unqueued")["spec"].get("nodeName"))
    assert status(cluster, "job")["numberOfRequeueings"] == 2
    cluster.delete("Pod", "unqueued")
    eventually(job_runs)

    cluster.patch("Pod", "job", {"metadata": {"ownerReferences": None}})
    cluster.delete("AppWrapper", "job")
    cluster.create(wrapper("next"))
    reaches(cluster, "next", running=1)
    assert cluster.get("Pod", "job") is None
