import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.idle import in_the_way
from gpu_spawner.core.scheduling.line import walk
from tests.support.records import NAMESPACE, node, pod, snapshot, workload


@pytest.mark.parametrize(
    ("waiting", "idle", "stopped"),
    [
        ([], "xyz", ""),
        ([workload(gpus=1)], "yxz", "y"),
        ([workload(gpus=2)], "zxy", "xy"),
        ([workload(gpus=2)], "xz", ""),
        ([workload(gpus=1, absent=True)], "xyz", ""),
        ([workload(gpus=3)], "xyz", ""),
        ([workload(gpus=2, created=1), workload(gpus=1, created=9999)], "x", ""),
    ],
)
def test_an_idle_server_is_stopped_only_if_somebody_then_starts(waiting, idle, stopped):
    records = [node("two", gpus=2), node("one", gpus=1), *waiting]
    for name, on in zip("xyz", ("two", "two", "one"), strict=True):
        records += (
            workload(gpus=1, name=name, phase=Phase.ADMITTED),
            pod(on, gpus=1, member=Membership(name)),
        )
    found = in_the_way(walk(snapshot(*records), 9999), [f"{NAMESPACE}/{name}" for name in idle])
    assert sorted(found) == [f"{NAMESPACE}/{name}" for name in stopped]
