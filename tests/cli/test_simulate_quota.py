import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.support.manifests import quota, wrapper


def simulate(*args, documents=()):
    command = ["simulate", "-o", "json", "-f", *map(str, args)]
    result = CliRunner().invoke(main, command, input=yaml.safe_dump_all(documents))
    assert result.exit_code == 0, result.output
    return {row["name"]: row for row in json.loads(result.stdout)}


def outcomes(rows):
    return [row["outcome"] for row in rows.values()]


def test_work_short_of_both_quota_and_room_is_told_about_quota(shared):
    rows = simulate(*sorted((shared / "cases/002-quota-overflow").glob("*.yaml")))
    assert outcomes(rows) == ["starts-now", "starts-now", "over-quota"]
    message = rows["batch-job-1"]["message"]
    assert "asks for 24 cpu, but quota node namespace-1" in message
    assert "Insufficient" not in message


@pytest.fixture
def borrowing(shared):
    return shared / "cases/003-borrowing"


def test_a_soft_limit_borrows_from_a_sibling(borrowing):
    assert outcomes(simulate(*borrowing.glob("*.yaml"))) == ["starts-now"]


@pytest.mark.parametrize(
    ("exceeded", "ample"), [("cpu", {"memory": "8000Mi"}), ("memory", {"cpu": 2000})]
)
def test_a_hard_limit_stops_work_that_exceeds_one_resource_alone(borrowing, exceeded, ample):
    root, teams = yaml.safe_load_all((borrowing / "tree.yaml").read_text())
    alpha = teams["spec"]["children"][0]["quotas"]
    alpha |= {"hardLimit": True, "requests": alpha["requests"] | ample}
    files = borrowing / "nodes.yaml", borrowing / "wrappers.yaml"
    (row,) = simulate("-", *files, documents=[root, teams]).values()
    assert row["outcome"] == "over-quota"
    assert f"{exceeded}, but quota node alpha" in row["message"]


CONTEST = [
    nodes.manifest("gpu", gpus=4),
    *quota(2, {"a": 1, "b": 1}),
    wrapper("first", team="b"),
    wrapper("borrower", team="b"),
    wrapper("owner", team="a"),
]


def test_without_reclaim_an_owner_waits_for_a_borrower():
    rows = simulate("-", documents=CONTEST)
    assert outcomes(rows) == ["starts-now", "starts-now", "waits-for-quota"]


def test_with_reclaim_the_borrower_returns_to_the_queue_and_both_are_told():
    rows = simulate("-", "--reclaim", documents=CONTEST)
    assert outcomes(rows) == ["starts-now", "waits-for-quota", "starts-now"]
    assert rows["borrower"]["message"].startswith("It is evicted for default/owner.")
    assert rows["owner"]["message"].endswith("It evicts default/borrower.")
