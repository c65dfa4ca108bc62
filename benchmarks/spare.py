"""A seeded week of notebook users, replayed with and without a backlog of spare jobs."""

from random import Random

from benchmarks.samples import Samples, percentile
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.scheduling.replay import Result, Run, replay
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from tests.support.records import node, snapshot

_WEEKS = 5
_HOUR, _DAY = 3600, 86400
_NODES, _GPUS_EACH = 4, 4
_SERVERS_A_DAY = 30
# A fifth more than the cluster could run if it did nothing else, so the backlog never runs out.
_SPARE_HOURS = 1.2 * _NODES * _GPUS_EACH * WEEK / _HOUR


def main(weeks: int = _WEEKS) -> None:
    cluster = snapshot(*(node(f"n{n}", gpus=_GPUS_EACH) for n in range(_NODES)))
    samples = Samples(f"A week on {_NODES * _GPUS_EACH} GPUs, with a notice of {SHUTDOWN} s")
    for seed in range(weeks):
        chance = Random(seed)
        servers, jobs = _servers(chance), _spare_jobs(chance)
        alone, shared = replay(cluster, servers), replay(cluster, [*servers, *jobs])
        before, after = (_p95_wait(one[: len(servers)]) for one in (alone, shared))
        samples.add("GPU time unused, with no spare jobs (%)", 100 - _share(alone))
        samples.add("GPU time unused, with them (%)", 100 - _share(shared), at_most=10)
        samples.add("GPU time in runs that were evicted (%)", _share(shared, evicted=True))
        samples.add("notebooks' p95 wait, with no spare jobs (s)", before)
        samples.add("notebooks' p95 wait, with them (s)", after)
        samples.add("its growth (s)", round(after - before), at_most=SHUTDOWN)
    samples.show()


def _servers(chance: Random) -> list[Run]:
    """Most start in office hours, and a quarter as many at the weekend."""
    return [
        Run(
            f"server-{day}-{number}",
            submitted=round(day * _DAY + chance.triangular(8, 19, 11) * _HOUR),
            duration=round(chance.uniform(0.5, 5) * _HOUR),
            gpus=chance.choices((1, 2, 4), (85, 12, 3))[0],
        )
        for day in range(7)
        for number in range(_SERVERS_A_DAY // (4 if day >= 5 else 1))
    ]


def _spare_jobs(chance: Random) -> list[Run]:
    """Each takes one GPU for one to three hours. A day's worth is submitted at each midnight."""
    return [
        Run(f"job-{n}", n % 7 * _DAY, round(chance.uniform(1, 3) * _HOUR), gpus=1, spare=True)
        for n in range(round(_SPARE_HOURS / 2))
    ]


def _share(results: list[Result], evicted: bool = False) -> float:
    """Return the percentage of the week's GPU time that was held, or held and then lost."""
    held = sum(
        one.run.gpus * max(0, min(stint.end, WEEK) - stint.start)
        for one in results
        for stint in (one.stints[:-1] if evicted else one.stints)
    )
    return 100 * held / (_NODES * _GPUS_EACH * WEEK)


def _p95_wait(results: list[Result]) -> float:
    return percentile([one.stints[0].start - one.run.submitted for one in results], 95)


if __name__ == "__main__":
    main()
