"""What a cluster with 2,000 waiting costs while nothing changes."""

import time

import psutil

from benchmarks.plane import dispatching, new_cluster
from benchmarks.samples import Samples
from tests.support.cluster import requests_served
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

_WAITING = 2000
_WINDOWS = 5
_WINDOW = 10
_READS = ("GET", "LIST", "WATCH")


def main() -> None:
    samples = Samples(f"A quiet cluster with {_WAITING:,} waiting, in {_WINDOW} s")
    with new_cluster() as cluster:
        cluster.add_node("gpu", gpus=1)
        cluster.create_all(*(wrapper(f"work-{index}") for index in range(_WAITING + 1)))

        def writes(of_leases: bool) -> float:
            return requests_served(
                cluster,
                lambda one: (
                    one["verb"] not in _READS and (one["resource"] == "leases") == of_leases
                ),
            )

        def all_are_told() -> bool:
            time.sleep(5)
            return all(one.get("status") for one in cluster.list("AppWrapper"))

        with dispatching(cluster) as dispatcher:
            process = psutil.Process(dispatcher.process.pid)
            eventually(all_are_told, timeout=600)
            for _ in range(_WINDOWS):
                others, leases = writes(of_leases=False), writes(of_leases=True)
                process.cpu_percent()
                time.sleep(_WINDOW)
                samples.add("the dispatcher's CPU (% of a core)", process.cpu_percent())
                samples.add("writes to Leases", writes(of_leases=True) - leases)
                samples.add("all other writes", writes(of_leases=False) - others, at_most=0)
    samples.show()


if __name__ == "__main__":
    main()
