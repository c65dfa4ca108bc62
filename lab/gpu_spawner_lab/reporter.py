"""Measuring the GPUs, and reporting to the hub.

Each has a thread, so that neither a driver nor a hub that hangs holds up the server or the other.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from logging import Logger
from threading import Event, Thread

from gpu_spawner_lab.gpus import LOOK_EVERY, Meter, Nvml
from gpu_spawner_lab.hub import TIMEOUT, Hub, Refused
from gpu_spawner_lab.processes import Processes

_USUAL_INTERVAL = 10.0
# A hub that takes no reports may be upgraded while this server runs.
_AFTER_A_REFUSAL = 300
_LOOK_FOR_A_GPU_EVERY = 60


class Reporter:
    """`env` has what JupyterHub tells every server that it starts."""

    def __init__(self, env: Mapping[str, str], log: Logger) -> None:
        self._hub = Hub(env)
        self._log = log
        self._meter = Meter(Nvml().read)
        self._processes = Processes()
        self._has_looked = Event()
        self._interval = _USUAL_INTERVAL
        self._trouble = ""

    def start(self) -> None:
        for work in (self._measure, self._keep_reporting):
            Thread(target=work, name="gpu-spawner-lab", daemon=True).start()

    def report(self) -> float:
        """Send one report, and return the seconds until the next."""
        try:
            report = {**self._meter.take(), "computing": self._processes.are_computing()}
            answer = self._hub.server("POST", "use", report)
            self._interval = max(float(answer["interval"]), LOOK_EVERY)
        except Exception as error:
            if isinstance(error, Refused) and error.status in (403, 404, 405):
                self._say(f"The hub takes no report of this server's GPU use ({error.status}).")
                return _AFTER_A_REFUSAL
            self._say(f"This server's GPU use cannot be reported for now: {error!r}")
            return min(self._interval, _USUAL_INTERVAL)
        problem = self._meter.problem
        self._say(f"No GPU use is measured in this server: {problem.detail}." if problem else "")
        return self._interval

    def _measure(self) -> None:
        while True:
            has_gpus = self._meter.look()
            self._has_looked.set()
            time.sleep(LOOK_EVERY if has_gpus else _LOOK_FOR_A_GPU_EVERY)

    def _keep_reporting(self) -> None:
        self._has_looked.wait(TIMEOUT)
        while True:
            time.sleep(self.report())

    def _say(self, trouble: str) -> None:
        if trouble and trouble != self._trouble:
            self._log.info("%s", trouble)
        self._trouble = trouble
