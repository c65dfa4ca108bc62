"""From samples to a pod's use."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.telemetry.prometheus import Series, Uses
from gpu_spawner.telemetry.use import RECENT_MINUTES, combine_pods, combine_sources

START = 600_000  # a whole minute
POD = "ns/ada"
MEMORY = "DCGM_FI_DEV_FB_USED"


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
    assert use(series([5, 5], MEMORY), at=10) is None


def test_one_working_gpu_of_two_keeps_a_pod_from_being_idle():
    found = use(series([80, 80], gpu="0"), series([0, 0], gpu="1"), at=10, gpus=2)
    assert (found.busy, found.at_work, found.idle_since) == (0.4, 0.5, None)


def test_a_pod_is_unknown_while_one_of_its_gpus_is_silent():
    assert use(series([80, 80], gpu="0"), series([0] * 8, gpu="1"), at=70, gpus=2) is None


def test_each_share_must_be_measured_though_two_may_be_of_one_card():
    shares = [series([0, 0], gpu="0", vgpu=share) for share in "01"]
    assert use(*shares, at=10, gpus=2).idle_since
    assert use(shares[0], at=10, gpus=2) is None


@pytest.mark.parametrize(
    ("other", "gpus"),
    [
        pytest.param([], 2, id="no series"),
        pytest.param([series([0, 0], gpu="0", job="b")], 2, id="the first is scraped twice"),
        pytest.param([series([2**32 - 1] * 2, gpu="1")], 2, id="only absurd samples"),
        pytest.param([series([5, 5], MEMORY, gpu="1")], 2, id="only memory"),
        pytest.param([series([5, 5], MEMORY, gpu="0", GPU_I_ID="2")], 2, id="another MIG instance"),
        pytest.param([series([5, 5], MEMORY, gpu="1")], 0, id="the count is unknown"),
    ],
)
def test_a_pod_is_unknown_if_one_of_its_gpus_has_never_been_measured(other, gpus):
    first = series([0, 0], gpu="0"), series([5, 5], MEMORY, gpu="0")
    assert use(*first, at=10).idle_since
    assert use(*first, *other, at=10, gpus=gpus) is None


@pytest.mark.parametrize("absurd", [2**32 - 1, 2**31 - 16, 2**47, 2**63 - 16, -1, "NaN"])
def test_an_absurd_sample_of_any_metric_is_dropped(absurd):
    usual = {"DEV_GPU_UTIL": 0, "PROF_GR_ENGINE_ACTIVE": 0, "DEV_FB_USED": 1, "DEV_FB_FREE": 3}

    def with_absurd(metric, where):
        values = {name: [value] * 8 for name, value in usual.items()}
        for index in where:
            values[metric][index] = absurd
        return use(*(series(values[name], f"DCGM_FI_{name}") for name in usual), at=70)

    for metric in usual:
        once, always = with_absurd(metric, [7]), with_absurd(metric, range(8))
        assert (once.memory_used, once.memory_total) == (2**20, 4 * 2**20)
        assert (once.busy, once.idle_since) == (always.busy, always.idle_since) == (0, START + 10)
        assert always.memory_total == (None if "FB" in metric else 4 * 2**20)


@pytest.mark.parametrize(
    ("card", "own", "neighbour", "idle_from"),
    [
        pytest.param([0, 0, 80, 0], [0] * 4, [0] * 4, 20, id="no pod's work may be this pod's"),
        pytest.param([0, 0, 80, 0], [0] * 4, [0, 0, 75, 0], 10, id="a neighbour's is not"),
        pytest.param([0] * 4, [0, 0, 5, 0], [0] * 4, 20, id="its own is, whatever the card says"),
    ],
)
def test_work_on_a_shared_card(card, own, neighbour, idle_from):
    answer = (
        series(own, UUID="a", vgpu="0"),
        series(neighbour, UUID="a", vgpu="1", pod="bo"),
        series(card, UUID="a", pod=""),
        series([90] * 4, UUID="b", pod=""),
    )
    assert use(*answer, at=30).idle_since == START + idle_from


def test_a_cards_work_counts_though_it_is_stored_after_its_pods_zeros():
    own, card = series([0] * 4, UUID="a", vgpu="0"), series([0, 0, 80, 0], UUID="a", pod="")
    uses = Uses().after([own], START + 30).after([own, card], START + 35)
    assert uses.of(POD).idle_since == uses.worked_at(POD) == START + 20


def test_a_pods_zero_is_no_measure_while_its_card_has_no_value():
    card = series([2**32 - 1] * 4, UUID="a", pod="")
    assert use(card, series([0] * 4, UUID="a", vgpu="0"), at=30) is None


def test_a_cards_last_holder_does_not_work_for_the_next():
    last = series([90, 90], UUID="a", pod="bo")
    uses = Uses().after([last, series([None, None, 0, 0], UUID="a")], START + 30)
    assert uses.worked_at(POD) == 0


def test_an_amd_partition_is_not_measured_by_the_zero_for_its_cards_activity():
    zero = series([0, 0], "gpu_gfx_activity", gpu_id="1", gpu_partition_id="1")
    assert use(zero, at=10) is None


def test_only_a_sample_that_shows_work_is_activity():
    def worked_at(*answer):
        return Uses().after(answer, START + 70).worked_at(POD)

    assert worked_at(series([0, 0, 9, 0, None, None, None, 0])) == START + 20
    assert worked_at(series([0, 0, 2**63]), series([5, 5], MEMORY)) == 0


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
