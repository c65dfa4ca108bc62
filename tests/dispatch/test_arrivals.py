"""The order of wrappers that came in one second, before any status records it."""

from operator import attrgetter

import pytest

from gpu_spawner.core.scheduling.state.cluster_state import Changes
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.snapshot import build_snapshot
from gpu_spawner.kube.cluster import Update
from tests.support.claims import claiming
from tests.support.manifests import pod, wrapper


def with_a_claim(name):
    made = pod(name)
    return wrapper(name, made | {"spec": claiming(made["spec"], "any-card")})


def at_versions(make_b, **versions):
    manifests = [make_b(name) if name == "b" else wrapper(name) for name in versions]
    for manifest, (name, version) in zip(manifests, versions.items(), strict=True):
        manifest["metadata"] |= {"uid": name, "resourceVersion": str(version)}
    return build_snapshot(Files(Document("", one) for one in manifests))


@pytest.mark.parametrize("make", [wrapper, with_a_claim])
def test_a_wrapper_that_arrives_during_a_term_stays_ahead_of_the_next(make):
    arrivals = Arrivals()
    state = arrivals.stamp(Update(at_versions(make), None, set())).applied_to(None)

    both = at_versions(make, b=1, a=2)
    changes = Changes({}, {one.key: one for one in both.workloads})
    state = arrivals.stamp(Update(both, changes, set())).applied_to(state)

    assert list(map(attrgetter("workload.name"), state.waiting)) == ["b", "a"]


@pytest.mark.parametrize("make", [wrapper, with_a_claim])
@pytest.mark.parametrize("incremental", [False, True])
def test_an_edit_does_not_cost_a_wrapper_its_place(incremental, make):
    arrivals = Arrivals()
    state = arrivals.stamp(Update(at_versions(make, b=1, a=2), None, set())).applied_to(None)

    edited = at_versions(make, b=3, a=2)
    changes = Changes({}, {one.key: one for one in edited.workloads if one.name == "b"})
    update = Update(edited, changes if incremental else None, set())
    state = arrivals.stamp(update).applied_to(state)

    assert list(map(attrgetter("workload.name"), state.waiting)) == ["b", "a"]
