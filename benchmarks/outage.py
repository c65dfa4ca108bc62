"""How soon the hub and the dispatcher are current again, after the API server was down for 90 s."""

import time
from concurrent.futures import ThreadPoolExecutor

import requests

from benchmarks.plane import dispatching, new_cluster
from benchmarks.samples import Samples
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.process import LOOPBACK, free_ports
from tests.support.manifests import ALLOW_ANYTHING
from tests.support.waiting import eventually

_OUTAGES = 3
_DOWN_FOR = 90


def main() -> None:
    samples = Samples(f"Current again, after an outage of {_DOWN_FOR} s")
    (port,) = free_ports(1)
    with new_cluster() as cluster:
        plane = cluster.plane
        cluster.add_node("gpu", gpus=1)
        # An API server that is starting refuses a service account for a moment, but not an admin.
        account = cluster.kubeconfig_for(cluster_rules=[ALLOW_ANYTHING])
        config = "gpu_spawner.hub.configure(c, dispatcher=False)"
        with (
            dispatching(cluster, f"--port={port}", kubeconfig=account),
            Hub(plane.directory / "hub", account, cluster.namespace, config=config) as hub,
            ThreadPoolExecutor() as pool,
        ):
            addresses = {
                "the hub": f"{hub.url}/hub/metrics",
                "the dispatcher": f"http://{LOOPBACK}:{port}/metrics",
            }

            def is_current(address: str) -> bool:
                with requests.Session() as session:
                    session.trust_env = False
                    answer = session.get(address, headers={"Authorization": f"token {hub.token}"})
                return "gpu_spawner_cluster_readable 1.0" in answer.text

            def current_at(address: str) -> float:
                return eventually(lambda: is_current(address) and time.perf_counter(), timeout=120)

            for _ in range(_OUTAGES):
                plane.stop_api_server()
                time.sleep(_DOWN_FOR)
                assert not any(map(is_current, addresses.values()))
                plane.start_api_server()
                ready = time.perf_counter()
                for who, at in zip(
                    addresses, pool.map(current_at, addresses.values()), strict=True
                ):
                    samples.add(f"{who} (s)", at - ready, at_most=5)
    samples.show()


if __name__ == "__main__":
    main()
