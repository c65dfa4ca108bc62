"""The answer to "can these pods run, for this team, now?", as data."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from gpu_spawner.core.model.budget import Balance
from gpu_spawner.core.model.constraints import Taint
from gpu_spawner.core.model.gpus import GpuModel, GpuNeed
from gpu_spawner.core.model.reservation import Reservation

OVER_BUDGET = "over-budget"


class Outcome(StrEnum):
    STARTS_NOW = "starts-now"
    WAITS_FOR_QUOTA = "waits-for-quota"
    NEEDS_SCALE_UP = "needs-scale-up"
    WAITS_FOR_CAPACITY = "waits-for-capacity"
    OVER_QUOTA = "over-quota"
    NEVER_FITS = "never-fits"
    NO_GPUS = "no-gpus"
    INVALID = "invalid"
    UNKNOWN = "unknown"

    @classmethod
    def _missing_(cls, value: object) -> "Outcome | None":
        """Read any verdict's `reason` back as its outcome."""
        return cls.WAITS_FOR_QUOTA if value == OVER_BUDGET else None

    @property
    def rank(self) -> int:
        """A sort key for outcomes. Lower is better for whoever is asking."""
        hopeful = (self.STARTS_NOW, self.UNKNOWN, self.NEEDS_SCALE_UP, self.WAITS_FOR_CAPACITY)
        return hopeful.index(self) if self in hopeful else len(hopeful) + list(Outcome).index(self)

    @property
    def waits(self) -> bool:
        """Whether the request waits for other work to leave."""
        return self in (self.WAITS_FOR_QUOTA, self.WAITS_FOR_CAPACITY)

    @property
    def refused(self) -> bool:
        """Whether no amount of waiting would help."""
        return self in (self.OVER_QUOTA, self.NEVER_FITS, self.NO_GPUS, self.INVALID)


@dataclass(frozen=True, slots=True)
class QuotaShortfall:
    tree: str
    node: str  # the quota node whose limit stopped the request
    resource: str
    asked: int
    used: int
    limit: int
    kept: int = 0  # set aside for work that has waited long
    own: bool = True  # whether the node is the team itself, not one that it shares
    instead: GpuModel | None = None  # where the quota is on a model: another that it may use
    # Under Kueue, `tree` is a flavor and `node` a ClusterQueue, and a team is named by this.
    local_queue: str = ""


@dataclass(frozen=True, slots=True)
class NamespaceShortfall:
    namespace: str
    name: str  # of the ResourceQuota
    key: str  # as the ResourceQuota spells it
    resource: str
    asked: int
    used: int
    limit: int


@dataclass(frozen=True, slots=True)
class RoomShortfall:
    """A pod needs more of one resource than the best node has: free, or ever if it never fits."""

    resource: str
    asked: int
    available: int
    node: str
    kept: bool = False  # it would fit but for room set aside for work that has waited long


@dataclass(frozen=True, slots=True)
class TooManyPods:
    """Each pod fits somewhere, but not all of them at once."""

    pods: int
    fit: int


@dataclass(frozen=True, slots=True)
class Untolerated:
    taint: Taint
    node: str


@dataclass(frozen=True, slots=True)
class Unselected:
    """No node that has the resources matches the pod's selector and affinity."""

    claim: str = ""  # the selector of a claim, if it is this that too few devices match
    mixed: str = ""  # a node where only some GPUs would do, and the pod could be given the others


@dataclass(frozen=True, slots=True)
class NoSuchGpu:
    """No node has a GPU of the model, or with the memory, that a pod asks for."""

    need: GpuNeed
    present: tuple[GpuModel, ...]  # the most memory first


@dataclass(frozen=True, slots=True)
class VolumeElsewhere:
    claim: str
    place: str


@dataclass(frozen=True, slots=True)
class VolumeInUse:
    """The work cannot start until another pod, which has one of its volumes, has gone."""

    claim: str
    pod: str  # its name, in the work's own namespace
    node: str
    exclusive: bool = False  # the volume takes one pod at a time, and not just one node
    job: str = ""  # the pod's id, if it is a background job


@dataclass(frozen=True, slots=True)
class VolumeAttached:
    """The work waits for room on one node, because another pod has one of its volumes there."""

    claim: str
    pod: str
    node: str
    job: str = ""


@dataclass(frozen=True, slots=True)
class VolumePromised:
    """Work that shares one of its volumes has been given room, and has no node yet."""

    claim: str
    workload: str  # its title


@dataclass(frozen=True, slots=True)
class OutOfService:
    """The only nodes that could hold it are cordoned, starting or missing their devices."""

    node: str


@dataclass(frozen=True, slots=True)
class Reserved:
    """The work would still be running in a window of this reservation, on what that needs."""

    reservation: Reservation
    start: float | None  # None once the window is open
    end: float
    grace_ends: float | None = None  # when unused GPUs go back to everyone, if that is to come
    fits: int = 0  # a time limit that would end before the window
    always: bool = False  # it is too long to end before any later window either
    without_gpus: bool = False  # what it needs is the CPU or memory that goes with reserved GPUs


@dataclass(frozen=True, slots=True)
class OverBudget:
    """A budget has less left than the work would use by its time limit."""

    balance: Balance  # which says when it renews
    gpus: int  # that it would pay for
    asked: float | None  # the work's time limit
    fits: int  # the seconds that are left for so many GPUs, or 0 if too few to start for
    flexible: bool = False  # the work takes whatever time is left, and so waits only for some


@dataclass(frozen=True, slots=True)
class SpareLeaving:
    """The work starts as soon as the spare work in its room, or in its quota, has stopped."""


@dataclass(frozen=True, slots=True)
class NoSpareRoom:
    """The work is spare, and there is no room that nobody else wants."""


@dataclass(frozen=True, slots=True)
class NeedsNodes:
    pools: tuple[str, ...]
    autoscaled: bool  # an autoscaler adds them, once it sees the pods


@dataclass(frozen=True, slots=True)
class PoolsSpent:
    """Only a new node would do, and the pools are at their maximum or have just failed."""

    pools: tuple[str, ...]
    unsuited: bool = False  # they could grow, but their latest nodes could not hold the pods


@dataclass(frozen=True, slots=True)
class AtMaxSize:
    """No node has room, and the autoscaler has stopped adding nodes for such pods."""


@dataclass(frozen=True, slots=True)
class BeyondPools:
    """Each pod fits some node, but the pools that it may use can never hold them all."""


@dataclass(frozen=True, slots=True)
class Missing:
    resource: str


@dataclass(frozen=True, slots=True)
class NotTogether:
    """One pod asks for several kinds of device. Each is on some node, but no node has them all."""

    resources: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class SharedGpu:
    """A pod asks for several GPUs, where each is only a share of a card."""

    resource: str


@dataclass(frozen=True, slots=True)
class Fault:
    """The workload is invalid, whatever is free."""

    text: str


class Blind(Enum):
    OUTAGE = auto()  # something cannot be read just now
    QUOTA = auto()
    CAPACITY = auto()
    DRA = auto()
    CLAIM = auto()  # what a claim to devices comes to
    POOLS = auto()


@dataclass(frozen=True, slots=True)
class Unseen:
    """The verdict rests on something that cannot be read."""

    what: Blind
    detail: str = ""


Obstacle = (
    QuotaShortfall
    | NamespaceShortfall
    | RoomShortfall
    | TooManyPods
    | Untolerated
    | Unselected
    | NoSuchGpu
    | VolumeElsewhere
    | VolumeInUse
    | VolumeAttached
    | VolumePromised
    | OutOfService
    | Reserved
    | OverBudget
    | SpareLeaving
    | NoSpareRoom
    | NeedsNodes
    | PoolsSpent
    | AtMaxSize
    | BeyondPools
    | Missing
    | NotTogether
    | SharedGpu
    | Fault
    | Unseen
)


@dataclass(frozen=True, slots=True)
class Verdict:
    outcome: Outcome
    obstacle: Obstacle | None = None
    lent: bool = False  # it waits within its team's guarantee, while other teams borrow
    ends_before: Reserved | None = None  # it starts with an end, and `fits` is the time until then
    cut_to_budget: OverBudget | None = None  # it starts with `fits` as its time limit

    @property
    def reason(self) -> str:
        """The word for it in a status."""
        return OVER_BUDGET if isinstance(self.obstacle, OverBudget) else self.outcome.value

    @property
    def time_given(self) -> int | None:
        """The time limit that it starts with, if that is less than its own."""
        return min(
            (cut.fits for cut in (self.ends_before, self.cut_to_budget) if cut), default=None
        )

    @property
    def admits(self) -> bool:
        """Whether the pods go to the scheduler now. An outage or unread quota admits nothing."""
        if isinstance(self.obstacle, Unseen):
            return self.obstacle.what not in (Blind.OUTAGE, Blind.QUOTA, Blind.CLAIM)
        if isinstance(self.obstacle, NeedsNodes):
            return self.obstacle.autoscaled
        return self.outcome is Outcome.STARTS_NOW


STARTS_NOW = Verdict(Outcome.STARTS_NOW)
