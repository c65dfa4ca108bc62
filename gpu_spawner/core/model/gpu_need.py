"""Which GPUs would do for a request."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from gpu_spawner.core.model.gpu_model import GpuModel, model_on, names_on

_GIB = 1024


@dataclass(frozen=True, slots=True)
class GpuNeed:
    """All of its parts must hold. One that is left empty allows any GPU."""

    models: tuple[str, ...] = ()  # any of these, by id
    memory: int = 0  # the least MiB of each GPU
    # A request is held to these two when it is admitted, so that it uses the quota it is charged.
    only: str = ""
    never: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.models or self.memory or self.only or self.never)

    def met_by(self, model: GpuModel) -> bool:
        return self._has_memory(model) and self.allows(model.names)

    def met_on(self, labels: Mapping[str, str], resource: str) -> bool:
        has_memory = self._has_memory(model_on(labels, resource))
        return has_memory and self.allows(names_on(labels, resource))

    def allows(self, names: Set[str]) -> bool:
        """Whether a GPU that goes by these names, in lower case, is of a model that would do."""
        return (
            (not self.models or any(model.lower() in names for model in self.models))
            and (not self.only or self.only.lower() in names)
            and not any(model.lower() in names for model in self.never)
        )

    def _has_memory(self, model: GpuModel) -> bool:
        # A driver keeps some memory for itself, so a card that is sold as 40 GB shows 40,536 MiB.
        nominal = max(model.memory, round(model.memory / _GIB) * _GIB)
        return not self.memory or (model.own_memory and nominal >= self.memory)


ANY_GPU = GpuNeed()
