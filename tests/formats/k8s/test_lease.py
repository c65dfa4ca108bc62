import time

import pytest

from gpu_spawner.formats.k8s.lease import LEASES, DispatcherScope, Lease


@pytest.mark.parametrize(
    ("renewed_in", "duration", "live"),
    [(-5, 15, True), (120, 15, True), (-90, 2**31 - 1, False), (10**9, 15, False)],
)
def test_no_number_keeps_a_lease_alive_for_long(renewed_in, duration, live):
    written = Lease("queue", "holder", time.time() + renewed_in, duration, DispatcherScope())
    assert LEASES.from_json(written.manifest()).live(time.time()) is live
