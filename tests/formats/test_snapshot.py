"""Being unable to read something just now is never a reason to admit, or to refuse."""

import pytest

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.formats.dispatcher_state import RECENT_USE
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.node_pools import MACHINE_APIS
from gpu_spawner.formats.snapshot import KINDS, build_snapshot
from tests.support.manifests import GPU, wrapper


class Unreadable(Files):
    def __init__(self, kind, for_now):
        room = {GPU: 1, "cpu": 8, "memory": "8Gi", "pods": 9}
        node = {"kind": "Node", "metadata": {"name": "n"}, "status": {"capacity": room}}
        objects = node, wrapper("a-fits"), wrapper("b-waits"), wrapper("c-too-large", gpus=2)
        super().__init__(Document("", one) for one in objects)
        self._kind, self._for_now = kind, for_now

    def trouble(self, kind):
        return "they cannot be read." if kind is self._kind else ""

    def stale(self, kind):
        return kind is self._kind and self._for_now


def line_without(kind, for_now=True):
    line = whole_pass(build_snapshot(Unreadable(kind, for_now)), 0)
    return line, [work.name for work in line.admitted]


@pytest.mark.parametrize(
    "kind",
    [kind for kind in KINDS if kind is not RECENT_USE],
    ids=lambda kind: kind.name or kind.resource.plural,
)
def test_in_an_outage_of_any_kind_the_line_keeps_its_order(kind):
    line, admitted = line_without(kind)

    assert admitted in ([], ["a-fits"])
    assert not any(verdict.outcome.refused for verdict in line.verdicts.values())
    assert [one.workload.name for one in line.held_up][-2:] == ["b-waits", "c-too-large"]


def test_the_sums_of_recent_use_decide_only_the_order_so_the_line_moves_without_them():
    line, admitted = line_without(RECENT_USE)

    assert admitted == ["a-fits"]
    assert [one.workload.name for one in line.held_up] == ["b-waits"]


def test_a_broken_machine_api_stops_no_work_that_has_room():
    assert line_without(MACHINE_APIS[0].machines)[1] == ["a-fits"]


def test_nodes_that_may_never_be_read_leave_it_to_the_scheduler():
    line, admitted = line_without(NODES, for_now=False)

    assert len(admitted) == 3
    assert {verdict.outcome for verdict in line.verdicts.values()} == {Outcome.UNKNOWN}
