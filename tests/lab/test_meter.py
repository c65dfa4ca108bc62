"""What a server finds out about its GPUs, through NVIDIA's bindings and the stand-in driver."""

import msgspec
import pynvml
import pytest
from gpu_spawner_lab.gpus import Meter, Nvml

from gpu_spawner.demo.stand_ins.nvml.sitecustomize import Library
from gpu_spawner.telemetry.servers import Report

CARD, SLICE = ("", 1000), ("1g.5gb", 1000)


class Server:
    def __init__(self, busy_file, monkeypatch):
        self.now, self._busy_file, self._monkeypatch = 0, busy_file, monkeypatch
        self._meter = Meter(Nvml().read, lambda: self.now)
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def has(self, *gpus):
        self.driver = Library(gpus, self._busy_file)
        self._monkeypatch.setattr(pynvml, "CDLL", lambda name: self.driver)

    def runs_at(self, state):
        self._busy_file.write_text(str(state))

    def after(self, *states):
        """The report that follows a look at each of these, a second apart."""
        for state in states:
            self.now += 1
            self.runs_at(state)
            self._meter.look()
        return msgspec.convert(self._meter.take(), Report)


@pytest.fixture
def server(tmp_path, monkeypatch):
    return Server(tmp_path / "busy", monkeypatch)


def test_a_report_has_the_mean_since_the_last_one(server):
    server.has(CARD, CARD)
    report = server.after(0, 20, 100)
    assert [gpu.busy for gpu in report.gpus] == pytest.approx([0.4, 0.4])
    assert (report.gpus[0].memory_used, report.gpus[0].memory_total) == (500 << 20, 1000 << 20)
    report = server.after(0, 0)
    assert (report.gpus[0].busy, report.worked_at, report.quiet_since) == (0, 3, 3)


def test_a_burst_between_two_looks_is_work_once(server):
    server.has(CARD)
    server.after(0)
    server.runs_at(50)
    server.driver.sample()
    assert server.after(0).worked_at == server.after(0, 0).worked_at == 2


def test_time_in_which_a_gpu_could_not_be_read_is_not_idle(server):
    server.has(CARD)
    assert server.after(0, 0, "lost").problem == "unreadable"
    report = server.after(0, 0)
    assert (report.problem, report.quiet_since, report.worked_at) == ("", 4, None)


def test_an_absurd_look_or_sample_is_neither_work_nor_rest(server):
    server.has(CARD)
    server.after(0, 0)
    server.runs_at("blank")
    server.driver.sample()
    report = server.after("blank", 0)
    assert (report.gpus[0].busy, report.worked_at, report.quiet_since) == (0, None, 1)
    assert server.after(80, "blank").gpus[0].busy == 0.8
    report = server.after("blank", "blank")
    assert (report.problem, report.quiet_since) == ("unreadable", server.now)


def test_a_driver_that_hangs_gives_no_measure(server):
    server.has(CARD)
    server.after(0, 0)
    server.now += 60
    assert server.after().problem == "unreadable"
    assert server.after(0).quiet_since == server.now


@pytest.mark.parametrize(("gpus", "problem"), [([CARD, SLICE], "unsupported"), ([], "unreadable")])
def test_gpus_that_show_no_use_are_never_quiet(server, gpus, problem):
    server.has(*gpus)
    report = server.after(0, 0, 0)
    assert (report.problem, report.quiet_since) == (problem, server.now)


def test_a_driver_that_comes_late_is_found(server, monkeypatch):
    def missing(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "CDLL", missing)
    assert server.after(0).problem == "no-driver"
    server.has(CARD)
    assert server.after(30).gpus[0].busy == 0.3
