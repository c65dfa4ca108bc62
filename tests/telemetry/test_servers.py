"""From a server's own reports to its use."""

import msgspec
import pytest

from gpu_spawner.telemetry.servers import ReceivedReport, Report
from gpu_spawner.telemetry.use import PodGpus

NOW = 1_800_000_000
ONE = PodGpus(1)


def report(*busy, **fields):
    """By default, its GPUs have been quiet for 600 s."""
    gpus = [{"busy": one, "memory_used": 1, "memory_total": 4} for one in busy]
    usual = {"gpus": gpus, "now": 1000, "looked_at": 1000, "quiet_since": 400, "worked_at": 400}
    return msgspec.convert(usual | fields, Report)


def test_a_first_report_has_the_idle_time_from_before_the_hub_started():
    reported = ReceivedReport.of(report(0, looked_at=999), NOW)
    use = reported.use(NOW, ONE)
    assert (use.idle_since, reported.worked_at, use.as_of) == (NOW - 600, NOW - 600, NOW - 1)


def test_one_working_gpu_of_two_keeps_a_server_from_being_idle():
    use = ReceivedReport.of(report(0.8, 0), NOW).use(NOW, PodGpus(2))
    assert (use.busy, use.at_work, use.idle_since) == (0.4, 0.5, None)
    assert (use.memory_used, use.memory_total, use.recent[-2:]) == (2, 8, (None, 0.4))


def test_a_late_report_is_not_new_work():
    first = ReceivedReport.of(report(0), NOW)
    late = ReceivedReport.of(report(0, now=1010, looked_at=1010), NOW + 19, first)
    assert late.use(NOW + 19, ONE).idle_since == late.worked_at == NOW - 600


def test_work_in_a_lost_report_is_not_missed():
    first = ReceivedReport.of(report(0), NOW)
    later = report(0, now=1100, looked_at=1100, quiet_since=1050, worked_at=1050)
    assert ReceivedReport.of(later, NOW + 100, first).use(NOW + 100, ONE).idle_since == NOW + 50


@pytest.mark.parametrize(
    ("sent", "held", "age", "why"),
    [
        pytest.param(report(0), ONE, 36, "sends no reports", id="stale"),
        pytest.param(report(problem="no-driver"), ONE, 0, "no NVML library", id="no driver"),
        pytest.param(report(None, problem="unsupported"), ONE, 0, "MIG", id="MIG"),
        pytest.param(report(0, None), PodGpus(2), 0, "cannot read", id="one of two is lost"),
        pytest.param(report(), ONE, 0, "cannot read", id="no GPUs"),
        pytest.param(report(0, problem="\x1b[2J"), ONE, 0, "cannot read", id="unknown problem"),
        pytest.param(report(0), PodGpus(2), 0, "more or fewer", id="a sidecar has one"),
        pytest.param(
            report(0, 0), PodGpus(1, shared=True), 0, "more or fewer", id="the whole node"
        ),
    ],
)
def test_what_is_no_measure(sent, held, age, why):
    reported = ReceivedReport.of(sent, NOW)
    assert reported.use(NOW + age, held) is None
    assert why in reported.problem(NOW + age, held)


@pytest.mark.parametrize("absurd", [2**64 - 1, -1])
def test_absurd_memory_is_dropped_and_the_work_beside_it_is_not(absurd):
    sent = report(gpus=[{"busy": 0.5, "memory_used": absurd, "memory_total": 4}])
    use = ReceivedReport.of(sent, NOW).use(NOW, ONE)
    assert (use.busy, use.memory_used, use.memory_total) == (0.5, None, 4)


def test_two_time_slices_may_be_one_card():
    assert ReceivedReport.of(report(0), NOW).use(NOW, PodGpus(2, shared=True)).idle_since


def test_a_new_pod_inherits_nothing_from_its_namesake():
    reported = ReceivedReport.of(report(0), NOW)
    assert reported.use(NOW + 2, ONE, since=NOW + 1) is None
    assert reported.use(NOW, ONE, since=NOW - 5).idle_since == NOW - 5


@pytest.mark.parametrize(
    "fields", [{"gpus": [{"busy": 90}]}, {"now": -1}, {"quiet_since": 1001}, {"worked_at": 1e9}]
)
def test_a_senseless_report_is_refused(fields):
    with pytest.raises(msgspec.ValidationError, match=next(iter(fields))):
        report(0, **fields)
