"""A cluster and what happens in it, as plain data: drawn from a seed, and shrunk if it fails."""

from dataclasses import MISSING, dataclass, fields, replace
from random import Random

MINUTE, HOUR, DAY = 60, 3600, 86400
TEAMS = ("course", "lab", "speech")
MODELS = ("T4", "A100", "L4")


class _Brief:
    """It prints without its defaults, so that a shrunken case can be pasted into a test."""

    def __repr__(self):
        given = (f for f in fields(self) if getattr(self, f.name) != f.default)
        shown = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in given)
        return f"{type(self).__name__}({shown})"


@dataclass(frozen=True, repr=False)
class Machine(_Brief):
    model: str
    gpus: int
    oddity: str = ""  # "tainted" or "mig" keeps ordinary GPU work off it, and "shared" batch work
    dra: bool = False  # a DRA driver gives out its GPUs, and no device plugin


@dataclass(frozen=True, repr=False)
class Team(_Brief):
    name: str
    gpus: int
    hard: bool = False
    models: tuple = ()  # pairs of a model and its quota


@dataclass(frozen=True, repr=False)
class Window(_Brief):
    """A reservation, or with `node` maintenance. A class arrives as each first window opens."""

    opens: int
    length: int = 2 * HOUR
    team: str = "course"
    gpus: int = 1
    model: str = ""
    node: int | None = None
    weekly: bool = False
    stops: bool = False
    made: int = 0


@dataclass(frozen=True, repr=False)
class Grant(_Brief):
    """A budget."""

    hours: float
    team: str = "lab"
    every: str = ""
    each_user: bool = False
    model: str = ""
    made: int = 0
    lasts: int | None = None
    edits: tuple = ()  # pairs of a time after it is made, and its hours from then on


@dataclass(frozen=True, repr=False)
class Work(_Brief):
    at: int = 0
    team: str = "lab"
    gpus: int = 1
    cpu: int = 1
    pods: int = 1
    model: str = ""
    limit: int | None = None
    runs: int = HOUR
    priority: int = 0
    user: str = "ann"
    volume: str = ""  # the claim "disk" takes one node at a time, and "solo" one pod
    # "batch", a hub's "server", or a server whose user works without a GPU "meanwhile"
    kind: str = "batch"
    answers_after: int | None = 1  # seconds, or None for a submitter who never does
    spare: bool = False
    sticks: bool = False  # when it is stopped, its pods outstay their grace period by an hour
    flexible: bool = False  # its limit is only a default


@dataclass(frozen=True, repr=False)
class Event(_Brief):
    at: int
    what: str  # a method of `World`
    target: int = 0  # which work, node or team


@dataclass(frozen=True, repr=False)
class Scenario(_Brief):
    machines: tuple
    work: tuple = ()
    teams: tuple = ()  # with none, there is no quota tree
    root: int = 99
    windows: tuple = ()
    events: tuple = ()
    grants: tuple = ()
    pool: str = ""  # the model of a pool at zero
    reclaim: bool = False
    fair_share: bool = False
    steers: bool = True
    keep_room_after: int = 30 * MINUTE
    teams_by_namespace: bool = False  # work names no team, and gets that of its namespace


def draw(seed, size=10):
    """`size` is how many workloads arrive, over about half an hour each."""
    chance = Random(seed)
    pick, span = chance.choice, size * 30 * MINUTE

    def one_in(n):
        return chance.randrange(n) == 0

    def moment(until=span):
        return chance.randrange(0, until, 5 * MINUTE) + pick((0, 0, chance.randrange(300)))

    machines = [Machine(pick(MODELS[:2]), pick((1, 2, 2, 4))) for _ in range(pick((1, 2, 2, 3)))]
    models, gpus = sorted({m.model for m in machines}), sum(m.gpus for m in machines)
    machines += [Machine(pick(MODELS), 2, pick(("tainted", "mig")))] if one_in(4) else []
    machines += [Machine(MODELS[0], 2, "shared")] if seed % 10 == 0 else []
    pool = pick(MODELS) if one_in(4) else ""
    limits = pick([(None,), (2 * HOUR,), *[(20 * MINUTE, HOUR, 3 * HOUR)] * 2, (HOUR, None)])

    def team(name):
        by_model = ((pick(models), pick((0, 1))),) if one_in(5) else ()
        return Team(name, pick((1, 2, 2, 4)), one_in(3), by_model)

    def window():
        opens = pick([HOUR + moment(), HOUR + moment(), HOUR + moment(), 3 * DAY + moment()])
        common = {"stops": one_in(2), "made": moment(opens - 20 * MINUTE) if one_in(3) else 0}
        if one_in(4):
            length = pick((HOUR, 3 * HOUR))
            return Window(opens, length, node=chance.randrange(len(machines)), **common)
        model = pick(models) if one_in(3) else ""
        count, whose = chance.randint(1, gpus + 1), pick(("course", "course", "speech"))
        return Window(opens, team=whose, gpus=count, model=model, weekly=one_in(2), **common)

    def work():
        kind, count = (
            pick(("batch", "batch", "server", "meanwhile")),
            pick((0, 1, 1, 1, 1, 2, 2, 4)),
        )
        return Work(
            at=moment(),
            team=pick(TEAMS),
            gpus=count if kind == "batch" else count or 1,
            cpu=pick((1, 1, 1, 3)) if count else pick((1, 7)),
            pods=2 if kind == "batch" and one_in(8) else 1,
            model=pick([*models, pool]) if count and one_in(2) else "",
            limit=pick(limits),
            runs=pick((10 * MINUTE, HOUR, 4 * HOUR, 9 * HOUR)),
            priority=int(one_in(10)),
            user=pick(("ann", "bob", "cy")),
            kind=kind,
            answers_after=pick((1, 1, 1, 4 * MINUTE, None)) if kind != "batch" else 1,
        )

    def grant():
        return Grant(
            pick((1, 3, 8)),
            pick(TEAMS),
            every=pick(("", "week", "week", "month")),
            each_user=one_in(2),
            model=pick(models) if one_in(3) else "",
            made=moment() if one_in(3) else 0,
            lasts=HOUR + moment() if one_in(5) else None,
            edits=((moment(), pick((0.5, 6, 20))),) if one_in(2) else (),
        )

    kinds = ("promote", "hold", "cancel", "restart", "outage", "lose_node", "revoke", "extend")
    events = [
        Event(moment(), pick((*kinds, "extend", "extend")), chance.randrange(size))
        for _ in range(pick((0, 0, 1, 2, size // 3)))
    ]
    scenario = Scenario(
        tuple(machines),
        work=tuple(work() for _ in range(size)),
        teams=() if one_in(3) else tuple(map(team, TEAMS)),
        root=pick((99, gpus, gpus, max(1, gpus - 1))),
        windows=tuple(window() for _ in range(pick((0, 0, 1, 1, 2)))),
        events=tuple(events),
        pool=pool,
        reclaim=one_in(2),
        fair_share=one_in(3),
        steers=not one_in(4),
        keep_room_after=pick((0, 30 * MINUTE, 30 * MINUTE)),
        teams_by_namespace=one_in(4),
    )
    if one_in(4):
        machines = [replace(one, dra=not (one.oddity or one_in(3))) for one in machines]
    if one_in(4):
        marked = (replace(w, spare=w.kind == "batch" and not one_in(4)) for w in scenario.work)
        scenario = replace(scenario, work=tuple(marked))
    has_spare = any(one.spare for one in scenario.work)
    if one_in(2 if has_spare else 4):
        claims = ("", "", "disk", "disk", "solo")
        mounting = (replace(w, volume=pick(claims)) if w.pods == 1 else w for w in scenario.work)
        scenario = replace(scenario, work=tuple(mounting))
    if has_spare and one_in(2):
        sticking = (replace(w, sticks=w.spare and one_in(2)) for w in scenario.work)
        scenario = replace(scenario, work=tuple(sticking))
    if one_in(3):
        marked = tuple(replace(w, flexible=bool(w.limit) and one_in(2)) for w in scenario.work)
        scenario = replace(scenario, work=marked, grants=(grant(), grant(), grant()))
    return replace(scenario, machines=tuple(machines))


def shrunk(scenario, fails):
    """The simplest scenario that single changes lead to, and that still `fails`."""
    while simpler := next(filter(fails, _simpler(scenario)), None):
        scenario = simpler
    return scenario


def _simpler(record):
    """Each way to drop one thing, or to put one field back to its default."""
    for field in fields(record):
        value = getattr(record, field.name)
        if field.default is not MISSING and value != field.default:
            yield replace(record, **{field.name: field.default})
        for at, item in enumerate(value if isinstance(value, tuple) else ()):
            choices = [(one,) for one in _simpler(item)] if isinstance(item, _Brief) else []
            dispensable = field.name != "teams" and (len(value) > 1 or field.default == ())
            for choice in [()] * dispensable + choices:
                yield replace(record, **{field.name: (*value[:at], *choice, *value[at + 1 :])})
