"""What keeping the history costs a hub while 2,000 wait."""

import asyncio
import time

from benchmarks.plane import new_cluster
from benchmarks.samples import Samples
from gpu_spawner.history import store
from gpu_spawner.history.watcher import Watcher
from gpu_spawner.queue import connect
from tests.support.cluster import Cluster
from tests.support.manifests import wrapper
from tests.support.waiting import soon

_WAITING = 2000
_ROUNDS = 5


async def _measure(cluster: Cluster, samples: Samples) -> None:
    history = store.open(str(cluster.plane.directory / "history.sqlite"), create=True)
    async with connect(cluster.kubeconfig) as queue:
        watcher = Watcher(queue, cluster.namespace, lambda pod, since: None)
        await queue.cluster.answered()

        async def timed(name: str) -> None:
            began = time.process_time()
            (await watcher.look()).save(history)
            samples.add(name, 1000 * (time.process_time() - began))

        await timed("seeing and saving them all")
        for index in range(_ROUNDS):
            cluster.create(wrapper(name := f"late-{index}"))
            await soon(lambda name=name: queue.find(name, cluster.namespace))
            await timed("one more arrives")
            await timed("nothing has changed")
    assert len(history.runs()) == _WAITING + _ROUNDS


def main() -> None:
    samples = Samples(f"One look by the recorder, with {_WAITING:,} waiting (ms of CPU)")
    with new_cluster() as cluster:
        cluster.create_all(*(wrapper(f"work-{index}") for index in range(_WAITING)))
        asyncio.run(_measure(cluster, samples))
    samples.show()


if __name__ == "__main__":
    main()
