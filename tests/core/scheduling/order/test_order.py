"""A guarantee comes before borrowing."""

import pytest

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.preview import NewRequest
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.records import node, promises, quota, snapshot, starts_by, workload

NOW = 100
TREE = [
    quota("root", gpus=8),
    quota("lab", "root", gpus=1),
    quota("class", "root", gpus=2),
    quota("capped", "root", gpus=1, hard=True),
]


def running(team, gpus):
    return workload(gpus=gpus, team=team, phase=Phase.RUNNING, admitted_at=1, time_limit=3600)


def line_of(*waiting, lab_holds=8):
    """`waiting` are teams, or teams with other fields, oldest first."""
    entries = (one if isinstance(one, tuple) else (one, {}) for one in waiting)
    works = [
        workload(**{"gpus": 1} | fields, name=str(at), team=team, created=at, time_limit=600)
        for at, (team, fields) in enumerate(entries)
    ]
    holders = [running("lab", 1) for _ in range(lab_holds)]
    return whole_pass(snapshot(node(gpus=8), *TREE, *holders, *works), NOW)


@pytest.mark.parametrize(
    ("waiting", "order"),
    [
        pytest.param(["lab", "class"], "10", id="before an older borrower"),
        pytest.param([("lab", {"priority": 1}), "class"], "01", id="but after a higher priority"),
        pytest.param(["lab", "class", "class", "class"], "1203", id="only as far as it goes"),
        pytest.param(["lab", ("class", {"gpus": 3}), "class"], "201", id="a large job spoils none"),
        pytest.param(["lab", "capped", "capped"], "120", id="a hard limit never borrows"),
        pytest.param(
            [("lab", {"phase": Phase.OFFERED}), "class"], "01", id="room held for it is its own"
        ),
        pytest.param(
            ["lab", ("class", {"gpus": 2, "phase": Phase.AWAY}), "class"],
            "120",
            id="those away use none",
        ),
    ],
)
def test_work_within_its_guarantee_goes_first(waiting, order):
    assert "".join(work.name for work, *_ in line_of(*waiting).considered) == order


def test_a_freed_gpu_goes_to_the_team_whose_guarantee_it_is():
    assert [work.name for work in line_of("lab", "lab", "class", lab_holds=7).admitted] == ["2"]


def test_only_those_whose_gpus_are_borrowed_are_told_so():
    borrower, student = (line_of("lab", "class").verdicts[f"hub/{at}"] for at in "01")

    assert "other teams are borrowing your team's GPUs" in users.explain(student)
    assert "other teams are borrowing" in admins.explain(student)
    assert "borrowing" not in users.explain(borrower) + admins.explain(borrower)


def test_a_borrowers_start_is_only_expected_since_anybody_may_go_before_it():
    line = line_of("lab", "class")
    assert starts_by(line)["hub/1"] <= starts_by(line)["hub/0"]
    assert "hub/0" not in promises(line)


@pytest.mark.parametrize(("team", "position"), [("class", 2), ("lab", 4)])
def test_a_preview_joins_the_line_where_the_request_would(team, position):
    line, request = line_of("lab", "lab", "class"), workload(gpus=1, team=team)
    line = NewRequest(request, line.state, NOW).line()
    assert line.positions.at_the_end(line.state.shape_of(request)) == position


def test_nobody_beyond_the_guarantee_is_told_that_it_is_borrowed():
    verdicts = line_of("class", "class", "class").verdicts.values()
    assert [verdict.lent for verdict in verdicts] == [True, True, False]
