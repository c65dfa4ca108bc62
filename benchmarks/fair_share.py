"""One user floods a full cluster: a replay of the same runs, with fair share and without.

Twenty others each submit a run now and then for three days. On the first morning, one user submits
more than the cluster can do in two days. There is no quota tree.
"""

import time
from random import Random

from benchmarks.samples import Samples, percentile
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.scheduling.replay import Run, replay, report
from tests.support.records import node, snapshot

_HOUR = 3600
_FLOODER = "flooder"
_SEEDS = 3


def main() -> None:
    samples = Samples("One user floods 32 GPUs")
    for seed in range(_SEEDS):
        runs = _runs(Random(seed))
        wait, utilisation = _replay(runs, Settings(), samples, "without")
        fair = _replay(runs, Settings(fair_share_half_life=24 * _HOUR), samples, "with")
        samples.add("the others' p95 wait, with over without", fair[0] / wait, at_most=0.2)
        samples.add("difference in utilisation (points)", abs(fair[1] - utilisation), at_most=2)
    samples.show()


def _runs(chance: Random) -> list[Run]:
    def run(user: str, submitted: float, gpus: int) -> Run:
        return Run(user, submitted, chance.uniform(0.5, 4) * _HOUR, gpus, user)

    flood = [run(_FLOODER, 6 * _HOUR + number, 1) for number in range(800)]
    return flood + [
        run(
            f"user-{chance.randrange(20)}",
            chance.uniform(0, 72 * _HOUR),
            chance.choice((1, 1, 1, 2)),
        )
        for _ in range(400)
    ]


def _replay(
    runs: list[Run], settings: Settings, samples: Samples, label: str
) -> tuple[float, float]:
    cluster = snapshot(*(node(f"node-{n}", gpus=4) for n in range(8)), settings=settings)
    began = time.process_time()
    results = replay(cluster, runs)
    took, overall = time.process_time() - began, report(cluster, results).overall
    assert not overall.never_started
    wait = percentile([one.wait or 0 for one in results if one.run.user != _FLOODER], 95)
    longest = max(one.wait or 0 for one in results if one.run.user == _FLOODER)
    samples.add(f"{label}: the others' p95 wait (min)", wait / 60)
    samples.add(f"{label}: the flood's longest wait (h)", longest / _HOUR)
    samples.add(f"{label}: utilisation (%)", 100 * overall.utilisation)
    samples.add(f"{label}: CPU time of the replay (s)", took)
    return wait, 100 * overall.utilisation


if __name__ == "__main__":
    main()
