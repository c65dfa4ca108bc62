"""The hub's own dispatcher, killed again and again. `-s` shows how long each gap was."""

import time

from tests.journeys.test_running_a_hub import dispatchers
from tests.support.waiting import eventually


def test_each_successor_leads_at_once_and_none_follows_the_hubs_stop(cluster, start_hub):
    hub = start_hub()

    def holder():
        return (cluster.get("Lease", "gpu-spawner") or {}).get("spec", {}).get("holderIdentity")

    holders = [eventually(holder)]
    for _ in range(3):
        [dispatcher], began = dispatchers(), time.monotonic()
        dispatcher.kill()
        eventually(lambda: holder() not in holders)
        print(f"Led again after {time.monotonic() - began:.1f} s")
        holders.append(holder())
    hub.process.stop()

    assert "Standing by" not in hub.log()
    assert hub.log().count("Starting service 'gpu-dispatcher'") == len(holders)
    assert not holder()
