import pytest

from gpu_spawner.core.model.constraints import (
    NODE_NAME,
    Placement,
    Requirement,
    Selector,
    Taint,
    Toleration,
    Volume,
)
from tests.support.records import ZONE

RESERVED = Taint("team", "vision", "NoSchedule")
IN_A = Requirement(ZONE, "In", ("a",))
IN_B = Requirement(ZONE, "In", ("b",))
ON_N1 = Requirement(NODE_NAME, "In", ("n1",))


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        (Toleration("team", value="vision"), True),
        (Toleration("team", value="speech"), False),
        (Toleration("team"), False),
        (Toleration("team", "Exists"), True),
        (Toleration("other", "Exists"), False),
        (Toleration(operator="Exists"), True),
        (Toleration("team", "Exists", effect="NoSchedule"), True),
        (Toleration("team", "Exists", effect="NoExecute"), False),
    ],
)
def test_a_toleration_matches_on_key_value_and_effect(toleration, tolerates):
    assert toleration.tolerates(RESERVED) is tolerates


@pytest.mark.parametrize(
    ("effect", "blocks"), [("NoSchedule", True), ("NoExecute", True), ("PreferNoSchedule", False)]
)
def test_every_taint_but_a_preference_must_be_tolerated(effect, blocks):
    spot = Taint("spot", effect=effect)
    placement = Placement((Toleration("team", "Exists"),))
    assert placement.untolerated((RESERVED, spot)) == (spot if blocks else None)


@pytest.mark.parametrize(
    ("operator", "values", "matched"),
    [
        ("In", ("3", "x"), {"3", "x"}),
        ("NotIn", ("3", "x"), {"10", "1_0", "", None}),
        ("Exists", (), {"3", "10", "1_0", "x", ""}),
        ("DoesNotExist", (), {None}),
        ("Gt", ("3",), {"10"}),
        ("Lt", ("10",), {"3"}),
        ("Gt", ("0_1",), set()),
        ("Gt", ("1", "2"), set()),
        ("Lt", (), set()),
    ],
)
def test_each_operator_matches_these_label_values(operator, values, matched):
    holds = Requirement("size", operator, values).holds
    labels = {value: {"size": value} for value in ("3", "10", "1_0", "x", "")} | {None: {}}
    assert {value for value in labels if holds("n1", labels[value])} == matched


@pytest.mark.parametrize(
    ("terms", "matches"),
    [
        (((IN_B,), (IN_A,)), True),
        (((IN_A, IN_B),), False),
        (((IN_A, ON_N1),), True),
        (((),), False),
        ((), False),
    ],
)
def test_any_term_will_do_if_all_of_it_holds(terms, matches):
    assert Selector(terms).matches("n1", {ZONE: "a"}) is matches


@pytest.mark.parametrize(
    ("terms", "place"),
    [
        (((IN_A, ON_N1),), "a"),
        (((IN_B,), (IN_A,)), "a or b"),
        (((ON_N1,),), "n1"),
        (((Requirement("disk", "Exists"),),), "one part of the cluster"),
        (((Requirement("disk.csi.azure.com/zone", "In", ("",)),),), "one part of the cluster"),
    ],
)
def test_a_volume_always_has_a_place_to_name(terms, place):
    assert Volume("home", Selector(terms)).place == place
