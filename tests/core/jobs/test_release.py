import random
from dataclasses import replace

import pytest

from gpu_spawner.core.jobs import runs
from gpu_spawner.core.jobs.release import IN_LINE_AT_ONCE, Hold, holds, without_the_stranded
from gpu_spawner.core.model.budget import Balance, Budget
from gpu_spawner.core.model.job import Exit, JobList, JobPhase, JobTemplate, Reason
from gpu_spawner.core.model.reservation import Window
from gpu_spawner.core.model.verdict import OverBudget

DAY = 86400


def submitted(*submissions, onto=None):
    """Each submission is its number of jobs, and its template's fields."""
    jobs = onto or JobList("ada", since=0)
    for count, fields in submissions:
        template = JobTemplate(id=jobs.next_id, uid="u", name="n", **{"gpus": 1} | fields)
        jobs = jobs.with_submission(template, range(count))
    return jobs


def moved(jobs, *ids, **changes):
    return jobs.with_jobs(replace(jobs.jobs[id_], **changes) for id_ in ids)


def released(jobs, in_line=(), without_volume=(), servers=0, shortfalls=None):
    found = holds(jobs, in_line, without_volume, servers, shortfalls or {})
    return [id_ for id_, hold in found.items() if not hold]


def short(fits, flexible, hours=20):
    balance = Balance(Budget("weekly", "class", hours), "ada", Window(0, 7 * DAY), 0, 0)
    return OverBudget(balance, 1, DAY, fits, flexible)


def test_an_array_is_released_a_few_at_a_time():
    jobs = submitted((1000, {}))
    assert released(jobs) == [1, 2, 3]
    jobs = moved(jobs, 1, 2, 3, phase=JobPhase.RELEASED)
    assert released(jobs, in_line={1, 2, 3}) == []
    assert released(jobs, in_line={3}) == [4, 5]


def test_a_loop_of_single_jobs_is_held_like_an_array():
    assert released(submitted(*[(1, {})] * 10)) == [1, 2, 3]


def test_jobs_that_wait_for_one_kind_of_gpu_do_not_hold_up_those_for_another():
    assert released(submitted((5, {"shape": "a100"}), (1, {"shape": "t4"}))) == [1, 2, 3, 6]


def test_an_array_keeps_to_its_own_limit():
    jobs = moved(submitted((9, {"at_once": 2})), 1, phase=JobPhase.RELEASED)
    assert holds(jobs, (), (), 0, {}) == {2: None} | dict.fromkeys(range(3, 10), Hold.ARRAY_LIMIT)


@pytest.mark.parametrize(("servers", "expected"), [(0, [1, 2]), (1, [1]), (2, []), (3, [])])
def test_servers_and_jobs_share_the_cap(servers, expected):
    assert released(submitted((3, {"user_cap": 2})), servers=servers) == expected


def test_small_jobs_do_not_starve_a_large_one_under_the_cap_but_those_with_no_gpu_pass():
    jobs = submitted(*((1, {"user_cap": 2, "gpus": gpus}) for gpus in (1, 2, 1, 0)))
    assert released(jobs) == [1, 4]


def test_a_users_spare_jobs_come_after_their_others_under_the_cap():
    assert released(submitted((5, {"user_cap": 1, "spare": True}), (1, {"user_cap": 1}))) == [6]


def test_a_run_that_is_leaving_keeps_its_gpus_and_its_job_waits_for_it():
    jobs = moved(submitted((2, {"user_cap": 1})), 1, leaving=True)
    assert holds(jobs, (), (), 0, {}) == {1: Hold.LAST_RUN, 2: Hold.USER_CAP}


def test_a_job_that_waits_for_a_volume_or_another_job_holds_none_of_its_users_up():
    capped = {"user_cap": 1}
    jobs = submitted((1, capped), (1, capped | {"after": (1,)}), (1, capped))
    assert holds(jobs, (), {1}, 0, {}) == {1: Hold.VOLUME, 2: Hold.AFTER, 3: None}


def test_jobs_that_wait_for_a_budget_take_none_of_the_cap_and_none_of_the_places_in_line():
    capped = {"user_cap": 2}
    jobs = submitted((5, capped), (1, capped), (1, capped | {"spare": True}))
    found = holds(jobs, (), (), 0, {1: short(3600, flexible=False)})
    assert found == dict.fromkeys(range(1, 6), Hold.BUDGET) | {6: None, 7: None}


@pytest.mark.parametrize(
    ("shortfall", "last_run", "runs_now"),
    [
        (short(0, flexible=True), None, False),
        (short(300, flexible=True), None, True),
        (short(300, flexible=False), None, False),
        (short(300, flexible=True), Reason.NODE_LOST, True),
        # It was stopped five minutes early, to save its work, and so gave those back.
        (short(300, flexible=True), Reason.OVER_BUDGET, False),
        (short(3600, flexible=True), Reason.OVER_BUDGET, True),
        (short(180, flexible=True, hours=0.05), Reason.OVER_BUDGET, True),
        (None, Reason.OVER_BUDGET, True),
    ],
)
def test_a_job_with_no_duration_runs_for_what_its_budget_has_left(shortfall, last_run, runs_now):
    jobs = moved(submitted((1, {})), 1, exit=last_run and Exit(last_run))
    assert bool(released(jobs, shortfalls={1: shortfall})) is runs_now


def test_a_job_follows_all_that_it_names():
    jobs = moved(submitted((2, {}), (1, {"after": (1, 2)})), 1, phase=JobPhase.SUCCEEDED)
    assert 3 not in released(jobs)
    assert released(moved(jobs, 2, phase=JobPhase.SUCCEEDED)) == [3]


@pytest.mark.parametrize("phase", [JobPhase.FAILED, JobPhase.CANCELLED])
def test_a_chain_is_cancelled_from_the_job_that_did_not_succeed(phase):
    jobs = submitted((1, {}), (1, {"after": (1,)}), (2, {"after": (2,)}), (1, {}))
    jobs = without_the_stranded(moved(jobs, 1, phase=phase), now=5)
    assert [job.exit and job.exit.detail for job in jobs.jobs.values()] == [None, *"122", None]
    assert [job.id for job in jobs.unfinished] == [5]


def test_old_jobs_are_forgotten_unless_a_job_follows_them_and_ids_are_not_used_again():
    jobs = moved(submitted((1200, {})), *range(1, 1201), phase=JobPhase.SUCCEEDED)
    jobs = submitted((1, {"after": (1,)}), onto=jobs)
    assert list(jobs.jobs) == [1, *range(201, 1202)]
    assert list(submitted((1, {"submitted": 31 * DAY}), onto=jobs).jobs) == [1, 1201, 1202]


@pytest.mark.parametrize("seed", range(30))
def test_every_job_ends_and_no_limit_is_passed_on_the_way(seed):
    rng, jobs, in_line = random.Random(seed), JobList("ada", since=0), set()
    for _ in range(6):
        fields = {
            "gpus": rng.randint(0, 3),
            "user_cap": 3,
            "shape": rng.choice("ab"),
            "spare": rng.random() < 0.3,
            "requeue": rng.random() < 0.5,
            "at_once": rng.choice([0, 1, 2]),
            "after": tuple(rng.sample(list(jobs.jobs), min(len(jobs.jobs), rng.randint(0, 1)))),
        }
        jobs = submitted((rng.randint(1, 6), fields), onto=jobs)
    exits = [Exit(Reason.EXITED, 0)] * 6 + [Exit(Reason.TIME_LIMIT), Exit(Reason.EVICTED)]
    for _ in range(2000):
        if not (jobs := without_the_stranded(jobs, 0)).unfinished:
            return
        ids = released(jobs, in_line)
        jobs, in_line = moved(jobs, *ids, phase=JobPhase.RELEASED), in_line | {*ids}
        out = [job for job in jobs.jobs.values() if job.phase is JobPhase.RELEASED or job.leaving]
        assert sum(jobs.template_of(job).gpus for job in out) <= 3
        assert len(in_line) <= 2 * IN_LINE_AT_ONCE
        job = rng.choice(out)
        if job.id in in_line:
            in_line.remove(job.id)
        elif job.leaving:
            jobs = jobs.with_jobs([runs.cleared(job)])
        else:
            jobs = jobs.with_jobs([runs.ended(job, jobs.template_of(job), rng.choice(exits), 0)])
    pytest.fail(f"These never ended: {jobs.unfinished}")
