"""From samples to a pod's use."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.telemetry.prometheus import Series, Uses
from gpu_spawner.telemetry.use import RECENT_MINUTES, combine_pods, combine_sources

START = 600_000  # a whole minute
POD = "ns/ada"


def series(values, name="DCGM_FI_DEV_GPU_UTIL", every=10, start=START, **labels):
    """None stands for a scrape that brought nothing."""
    samples = [(start + every * n, str(one)) for n, one in enumerate(values) if one is not None]
    return Series({"__name__": name, "namespace": "ns", "pod": "ada", **labels}, samples)


def use(*answer, at, **options):
    return Uses().after(answer, START + at).of(POD, **options)


@pytest.mark.parametrize(
    ("values", "idle_from"),
    [
        pytest.param([0, 0, 0, 0, 0, 0, 0, 0], 10, id="once the scrape interval is known"),
        pytest.param([0, 0, 0, 1, 0, 0, 0, 0], 30, id="a short burst is work"),
        pytest.param([0, 0, 0, None, 0, 0, 0, 0], 10, id="one lost scrape is no silence"),
        pytest.param([0, 0, 0, None, None, None, 0, 0], 60, id="a silence is not idle time"),
        pytest.param([0, 0, 0, "NaN", "+Inf", -1, 0, 0], 60, id="nor are senseless values"),
        pytest.param([0, 0, 0, 2**32 - 1, 0, 0, 0, 0], 10, id="DCGM's mark of no value is no work"),
    ],
)
def test_idle_time_is_an_unbroken_run_of_samples_without_work(values, idle_from):
    found = use(series(values), at=70)
    assert (found.idle_since, found.as_of) == (START + idle_from, START + 70)


@pytest.mark.parametrize(("every", "known_for"), [(1, 5), (15, 47), (60, 150)])
def test_samples_go_stale_after_a_few_scrape_intervals(every, known_for):
    samples = series([0, 0, 0], every=every)
    assert use(samples, at=2 * every + known_for)
    assert use(samples, at=2 * every + known_for + 1) is None


def test_memory_alone_says_nothing_about_work():
    assert use(series([5, 5], "DCGM_FI_DEV_FB_USED"), at=10) is None


def test_one_working_gpu_of_two_keeps_a_pod_from_being_idle():
    found = use(series([80, 80], gpu="0"), series([0, 0], gpu="1"), at=10, gpus=2)
    assert (found.busy, found.at_work, found.idle_since) == (0.4, 0.5, None)


def test_a_pod_is_unknown_while_one_of_its_gpus_is_silent():
    assert use(series([80, 80], gpu="0"), series([0] * 8, gpu="1"), at=70, gpus=2) is None


def test_two_shares_of_one_card_are_one_device():
    shares = [series([0, 0], gpu="0", vgpu=share) for share in "01"]
    assert use(*shares, at=10, gpus=2, shared=True).idle_since


def test_a_pod_is_unknown_if_one_of_its_gpus_has_never_been_measured():
    memory = series([5, 5], "DCGM_FI_DEV_FB_USED", gpu="1")
    assert use(series([0, 0], gpu="0"), at=10, gpus=2) is None
    assert use(series([0, 0], gpu="0"), memory, at=10, gpus=2, shared=True) is None


def test_only_a_sample_that_shows_work_is_activity():
    def worked_at(*answer):
        return Uses().after(answer, START + 70).worked_at(POD)

    assert worked_at(series([0, 0, 9, 0, None, None, None, 0])) == START + 20
    assert worked_at(series([0, 0, 2**63]), series([5, 5], "DCGM_FI_DEV_FB_USED")) == 0


def test_work_that_either_source_saw_is_work():
    early, late, busy = (use(series(one), at=30) for one in ([0] * 4, [0, 0, 9, 0], [50] * 4))
    assert (
        combine_sources(early, late).idle_since
        == combine_sources(late, early).idle_since
        == START + 20
    )
    assert (
        combine_sources(early, busy).idle_since is combine_sources(busy, early).idle_since is None
    )


def test_either_metric_shows_work_and_the_profilers_noise_does_not():
    def profiled(value):
        return use(series([0, 0]), series([value] * 2, "DCGM_FI_PROF_GR_ENGINE_ACTIVE"), at=10)

    assert (profiled(0.3).busy, profiled(0.3).idle_since) == (0.3, None)
    assert profiled(0.00002).idle_since


def test_a_card_that_is_scraped_twice_is_counted_once():
    metrics = {"GPU_UTIL": 50, "FB_USED": 1, "FB_FREE": 3}
    twice = [
        series([value] * 2, f"DCGM_FI_DEV_{name}", job=job)
        for name, value in metrics.items()
        for job in "ab"
    ]
    found = use(*twice, at=10)
    assert (found.busy, found.memory_used, found.memory_total) == (0.5, 2**20, 4 * 2**20)


def test_a_new_pod_does_not_inherit_the_idle_time_or_the_chart_of_its_namesake():
    samples = series([0] * 13)
    found = use(samples, at=120, since=START + 65)
    assert (found.idle_since, found.recent[-3:]) == (START + 65, (None, 0, 0))
    assert use(samples, at=125, since=START + 121) is None


def test_the_chart_has_each_minutes_mean():
    found = use(series([100, 0, None, None, 20, 20], every=30), at=150)
    assert found.recent == (None,) * (RECENT_MINUTES - 3) + (0.5, None, 0.2)


def test_a_workload_is_idle_only_since_all_its_pods_are():
    early, late, busy = (use(series(one), at=30) for one in ([0] * 4, [0, 0, 9, 0], [50] * 4))
    assert combine_pods([early, late]).idle_since == START + 20
    assert (combine_pods([early, busy]).idle_since, combine_pods([early, busy]).busy) == (
        None,
        0.25,
    )


@given(st.lists(st.sampled_from([0, 0, 50, None]), min_size=38, max_size=41), st.data())
def test_overlapping_polls_give_the_same_as_one(values, data):
    whole, uses = series(values), Uses()
    for end in sorted(data.draw(st.sets(st.integers(0, 400))) | {400}):
        part = [one for one in whole.values if uses.until - 45 < one[0] <= START + end]
        uses = uses.after([Series(whole.metric, part)], START + end)
    found, expected = uses.of(POD), use(whole, at=400)
    assert found == expected
    assert not found or found.recent == expected.recent
