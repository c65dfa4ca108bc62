"""Noticing whose estimate an admin's control has moved."""

from collections.abc import Iterable, Mapping

from gpu_spawner.core.messages.moves import with_moves
from gpu_spawner.core.messages.places import Place
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.kind import seconds


class Moves:
    """It compares each full pass with the last. Admission does not depend on what it remembers."""

    def __init__(self) -> None:
        self._places: Mapping[str, Place] = {}
        self._controlled: dict[str, float] = {}  # when each uid last was

    def noted_in(
        self, places: Mapping[str, Place], wrappers: Iterable[Wrapper]
    ) -> Mapping[str, Place]:
        controlled = {
            one.meta.uid: seconds(one.status.controls.last_at)
            for one in wrappers
            if one.status.controls
        }
        new = dict(controlled.items() - self._controlled.items())
        self._places, self._controlled = with_moves(self._places, places, new), controlled
        return self._places
