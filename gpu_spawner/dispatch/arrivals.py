"""The order in which wrappers came, which creationTimestamp is too coarse to show."""

import time
from collections.abc import Container, Iterable

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.appwrapper.wrapper import Wrapper


class Arrivals:
    """When each wrapper was first seen, until its status has recorded that."""

    def __init__(self) -> None:
        self._stamps: dict[str, float] = {}
        self._last = 0.0

    def note(self, wrappers: Iterable[Wrapper]) -> None:
        new = (w.workload for w in wrappers if not w.workload.first_seen)
        for workload in sorted(new, key=lambda workload: workload.arrival):
            if workload.uid not in self._stamps:
                # The status keeps microseconds, and no two may be equal.
                self._last = self._stamps[workload.uid] = max(time.time(), self._last + 2e-6)

    def keep_only(self, uids: Container[str]) -> None:
        self._stamps = {uid: at for uid, at in self._stamps.items() if uid in uids}

    def of(self, workload: Workload) -> float:
        return workload.first_seen or self._stamps[workload.uid]
