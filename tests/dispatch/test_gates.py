"""What a gated pod is believed about, since its tenant can write its status."""

from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import Changes
from gpu_spawner.dispatch.assumed import Grants
from gpu_spawner.kube.cluster import Update
from tests.support.records import node, pod, quota, snapshot, workload

MODEL = workload(gpus=1, name="pod:model", exists=True)
TREE = quota("root", gpus=1), quota("default", "root", gpus=1), quota("other", "root")
BORROWER = (
    workload(gpus=1, name="borrower", team="other", phase=Phase.RUNNING, admitted_at=1),
    pod("n", gpus=1, member=Membership("borrower")),
)


def after_a_pass(grants, phase, *records, reclaim=True):
    """The phase that the pass took the pod to be in."""
    model = replace(MODEL, phase=phase)
    cluster = snapshot(node("n", gpus=1), *TREE, model, *records, reclaim=reclaim)
    update = grants.checked(Update(cluster, Changes(workloads={model.key: model}), set()))
    grants.note(whole_pass(update.snapshot, 0))
    assert update.changes.workloads[model.key] == update.snapshot.workloads[0]
    return update.snapshot.workloads[0].phase


@pytest.mark.parametrize("forged", [Phase.PREEMPTING, Phase.PROVISIONING])
def test_a_phase_that_no_pass_has_granted_is_ignored(forged):
    grants = Grants()
    after_a_pass(grants, Phase.WAITING)
    assert [after_a_pass(grants, forged) for _ in range(2)] == [Phase.WAITING] * 2


def test_room_that_was_cleared_for_it_stays_its_own():
    grants = Grants()
    after_a_pass(grants, Phase.WAITING, *BORROWER)
    assert after_a_pass(grants, Phase.PREEMPTING) is Phase.PREEMPTING


@pytest.mark.parametrize(("reclaim", "phase"), [(True, Phase.PREEMPTING), (False, Phase.WAITING)])
def test_a_new_leader_carries_on_only_what_it_could_have_begun(reclaim, phase):
    assert after_a_pass(Grants(), Phase.PREEMPTING, reclaim=reclaim) is phase
