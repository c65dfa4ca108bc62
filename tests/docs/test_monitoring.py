"""The dashboard's and the alerts' queries, against the metrics that the processes really have."""

import json
from pathlib import Path

import promql_parser
import pytest
import yaml

from tests.support.metrics import DERIVED, labels_by_series

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy" / "monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
GROUPS = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
QUERIES = {
    **{f"{p['title']} {t['refId']}": t["expr"] for p in PANELS for t in p["targets"]},
    **{rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]},
}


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


def test_every_metric_is_documented():
    page = (ROOT / "docs" / "operating.md").read_text()
    assert [s for s in labels_by_series() if not s.endswith(DERIVED) and f"`{s}`" not in page] == []
