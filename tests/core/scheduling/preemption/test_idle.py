import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.preemption.idle import idle_in_the_way
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import NAMESPACE, node, pod, quota, snapshot, workload


@pytest.mark.parametrize(
    ("waiting", "idle", "stopped"),
    [
        ([], "xyz", ""),
        ([workload(gpus=1)], "yxz", "y"),
        ([workload(gpus=1, name="a"), workload(gpus=1, name="b")], "zyx", "yz"),
        ([workload(gpus=2, created=1), workload(gpus=1, created=2)], "zyx", "xyz"),
        ([workload(gpus=2)], "zxy", "xy"),
        ([workload(gpus=2)], "xz", ""),
        ([workload(gpus=1, phase=Phase.AWAY)], "xyz", ""),
        ([workload(gpus=3)], "xyz", ""),
        ([workload(gpus=2, created=1), workload(gpus=1, created=9999)], "x", ""),
    ],
)
def test_an_idle_server_is_stopped_only_if_somebody_then_starts(waiting, idle, stopped):
    records = [node("two", gpus=2), node("one", gpus=1), *waiting]
    for name, on in zip("xyz", ("two", "two", "one"), strict=True):
        records += (
            workload(gpus=1, name=name, phase=Phase.RUNNING),
            pod(on, gpus=1, member=Membership(name)),
        )
    found = idle_in_the_way(
        whole_pass(snapshot(*records), 9999), [f"{NAMESPACE}/{name}" for name in idle]
    )
    assert sorted(found) == [f"{NAMESPACE}/{name}" for name in stopped]


@pytest.mark.parametrize(
    ("waiting", "idle", "stopped"),
    [
        pytest.param("lab", "s", "", id="not a student, for a borrower"),
        pytest.param("lab", "sx", "x", id="but another borrower"),
        pytest.param("class", "x", "x", id="a borrower, for a student"),
        pytest.param("class", "s", "s", id="a student, for another within the guarantee"),
    ],
)
def test_nobody_within_their_guarantee_is_stopped_for_a_borrower(waiting, idle, stopped):
    tree = quota("root", gpus=8), quota("class", "root", gpus=2), quota("lab", "root", gpus=1)
    records = [node("n", gpus=3), *tree, workload(gpus=1, team=waiting)]
    for name, team in zip("sxy", ("class", "lab", "lab"), strict=True):
        records += (
            workload(gpus=1, name=name, team=team, phase=Phase.RUNNING),
            pod("n", gpus=1, member=Membership(name)),
        )
    found = idle_in_the_way(
        whole_pass(snapshot(*records), 9999), [f"{NAMESPACE}/{name}" for name in idle]
    )
    assert sorted(found) == [f"{NAMESPACE}/{name}" for name in stopped]
