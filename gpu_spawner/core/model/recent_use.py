"""GPU time that counts for less as it ages: what fair share remembers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Consumer(NamedTuple):
    """Whom use is charged to."""

    team: str
    namespace: str
    user: str = ""  # empty for work that names nobody

    @property
    def is_vouched_for(self) -> bool:
        """A name that nothing vouches for is kept under its namespace's, as in `batch/ann`."""
        return bool(self.user) and not self.user.startswith(f"{self.namespace}/")


class Use(NamedTuple):
    gpu_seconds: float = 0
    gpus: int = 0  # that it holds, and so the rate at which `gpu_seconds` grows
    overdue_gpus: int = 0  # those of them that it got only after a very long wait
    relieved_at: float = 0  # when such work last started or ended


@dataclass(frozen=True, slots=True)
class RecentUse:
    """Each sum as of one moment, with its rate, from which it follows for any later moment.

    So the record changes only when work starts or ends, and no run can be counted twice.
    """

    at: float = 0
    half_life: float = 1
    by_consumer: Mapping[Consumer, Use] = field(default_factory=dict)


def accrued(seconds: float, half_life: float) -> float:
    """What one GPU that has been held for the last `seconds` counts for now."""
    rate = math.log(2) / half_life
    return -math.expm1(-rate * max(0, seconds)) / rate
