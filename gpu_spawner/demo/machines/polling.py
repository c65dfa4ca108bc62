"""The loop that each stand-in for a cloud runs."""

import logging
import threading
from abc import ABC, abstractmethod
from typing import Self

from gpu_spawner.demo.api import REQUEST_ERRORS, Api

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Polling(ABC):
    """Runs for one `with` block. It acts on the latest state, so any step can be tried again."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._stopping = threading.Event()
        self._worker = threading.Thread(target=self._work, name=type(self).__name__, daemon=True)

    def __enter__(self) -> Self:
        self._worker.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopping.set()
        self._worker.join()

    def _work(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self._step()
            except (*REQUEST_ERRORS, KeyError, ValueError) as error:
                # The dispatcher reports a MachineSet that has been edited into nonsense.
                log.debug("Will try the pools again: %r", error)

    @abstractmethod
    def _step(self) -> None: ...
