"""The order of wrappers that came in one second, before any status records it."""

from operator import attrgetter

import pytest

from gpu_spawner.core.scheduling.state.cluster_state import Changes
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.snapshot import build_snapshot
from gpu_spawner.kube.cluster import Update
from tests.support.manifests import wrapper


def at_versions(**versions):
    manifests = [wrapper(name) for name in versions]
    for manifest, (name, version) in zip(manifests, versions.items(), strict=True):
        manifest["metadata"] |= {"uid": name, "resourceVersion": str(version)}
    return build_snapshot(Files(Document("", one) for one in manifests))


@pytest.mark.parametrize("incremental", [False, True])
def test_an_edit_does_not_cost_a_wrapper_its_place(incremental):
    arrivals = Arrivals()
    state = arrivals.stamp(Update(at_versions(b=1, a=2), None, set())).applied_to(None)

    edited = at_versions(b=3, a=2)
    changes = Changes({}, {one.key: one for one in edited.workloads if one.name == "b"})
    update = Update(edited, changes if incremental else None, set())
    state = arrivals.stamp(update).applied_to(state)

    assert list(map(attrgetter("workload.name"), state.waiting)) == ["b", "a"]
