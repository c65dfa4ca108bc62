"""The dashboard's and the alerts' queries, against the metrics that the processes really have."""

from pathlib import Path

import promql_parser
import pytest

from tests.support import prometheus
from tests.support.metrics import DERIVED, labels_by_series
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
QUERIES = prometheus.PANELS | prometheus.ALERTS


def uses(expression, grouped=()):
    """Each series that a query reads, with the labels that it matches or groups by."""
    if isinstance(expression, promql_parser.VectorSelector):
        yield expression.name, {*grouped, *(one.name for one in expression.matchers.matchers)}
    if isinstance(expression, promql_parser.AggregateExpr) and expression.modifier:
        grouped = expression.modifier.labels
    inner = [
        getattr(expression, field, None) for field in ("expr", "lhs", "rhs", "vector_selector")
    ]
    for child in filter(None, [*inner, *getattr(expression, "args", ())]):
        yield from uses(child, grouped)


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_a_query_names_real_series_and_labels(query):
    found = list(uses(promql_parser.parse(query)))
    assert found
    for series, labels in found:
        assert labels <= labels_by_series()[series]


def test_prometheus_evaluates_every_rule_and_query(tmp_path):
    with prometheus.running(tmp_path) as monitor:
        healthy = dict.fromkeys(prometheus.ALERTS, "ok")
        eventually(lambda: {name: r["health"] for name, r in monitor.rules().items()} == healthy)
        assert not any(map(monitor.query, prometheus.PANELS.values()))


def test_every_metric_is_documented():
    page = (ROOT / "docs" / "operating.md").read_text()
    assert [s for s in labels_by_series() if not s.endswith(DERIVED) and f"`{s}`" not in page] == []
