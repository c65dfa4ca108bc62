"""No time is added for a team that is over a hard limit."""

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.extension import STEP, Bound, Extension, extension
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.manifests import model
from tests.support.records import node, pod, quota, snapshot, workload

NOW = 1_799_150_400
ROOT = quota("root", gpus=4, models={"T4": 4})
REFUSED, GRANTED = Extension(0, Bound.QUOTA), Extension(STEP)


def lab(parent="root", gpus=4, t4s=4, hard=True):
    return quota("lab", parent, gpus=gpus, models={"T4": t4s}, hard=hard)


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ([ROOT, lab(gpus=2)], GRANTED),
        ([ROOT, lab(gpus=0, hard=False)], GRANTED),
        ([ROOT, lab(gpus=0)], REFUSED),
        ([ROOT, lab(gpus=1)], REFUSED),
        ([ROOT, lab(t4s=0)], REFUSED),
        ([ROOT, quota("school", "root", gpus=1, hard=True), lab("school")], REFUSED),
        ([quota("root", gpus=1), lab(hard=False)], REFUSED),
    ],
)
def test_two_gpus_are_kept_for_longer_only_within_every_hard_limit(tree, expected):
    work = workload(gpus=2, team="lab", time_limit=600, phase=Phase.RUNNING, admitted_at=NOW)
    held = pod("t4", gpus=2, member=Membership(work.name))
    line = whole_pass(snapshot(node("t4", gpus=4, labels=model("T4")), work, held, *tree), NOW)
    assert extension(line, work.key) == expected
