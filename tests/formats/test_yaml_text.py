"""What is read is what PyYAML's own loader gives, and so is the position of a fault."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_spawner.formats import yaml_text
from gpu_spawner.formats.kind import FormatError

VALID = [
    "",
    "---\n---\na\n...\n",
    "[yes, 'yes', No, off, ~, null, '', 010, 0x1f, 1_000, 1e3, 1.0e+3, .inf, 8Gi, yes]",
    "[2024-05-01, 2024-05-01T10:00:00Z, '2024-05-01', 2024-05-01 10:00:00.5 +02:00]",
    "[1, !!str 1, '1', !!int '1', !!float 1, ! 1, !!binary aGk=, 1]",
    "{1: a, true: b, ~: c, =: d, '<<': e, k: 1, k: 2}",
    "a: |\n  1\nb: >-\n  true\nc:\n",
    "[&a {x: 1, y: 1}, &b {y: 2, z: 2}, {x: 0, <<: [*a, *b]}, {<<: []}]",
    "[&a {x: 1}, &b {<<: *a, y: 2}, {<<: *b}, {<<: {z: 3}}, *b]",
    "[&k key, {*k : *k}]",
    "&a 1\n---\n&a 2",
    "[!!map {a: 1}, !!seq [1], !!set {a, b}, !!omap [a: 1], !!pairs [a: 1, a: 2]]",
]


@pytest.mark.parametrize("text", VALID)
@pytest.mark.parametrize("as_text", [False, True])
def test_values_and_their_order_are_pyyamls(text, as_text):
    expected = list(yaml.load_all(text, yaml.CBaseLoader if as_text else yaml.CSafeLoader))
    loader = yaml_text.TextLoader if as_text else yaml_text.Loader
    assert repr(yaml_text.load_all(text, loader)) == repr(expected)


def test_a_time_is_text_as_it_is_to_kubectl_and_not_a_number_in_base_60():
    assert yaml_text.load("[1:30, 0:30:00, 1:30.5]") == ["1:30", "0:30:00", "1:30.5"]


@settings(derandomize=True, deadline=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.dates() | st.text("01.:-e<= yn\né"),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("01<=n"), inner),
    ),
    st.booleans(),
)
def test_whatever_is_written_is_read_back(value, flow):
    twice = [value, value]  # the second may be an alias
    assert yaml_text.load(yaml.safe_dump(twice, default_flow_style=flow)) == twice


@pytest.mark.parametrize(
    "text",
    [
        "a: [1,\nb: 2",
        "a:\n\tb: 1",
        "a: *nowhere",
        "&a 1\n---\n*a",
        "[&a 1, &a 2]",
        "a: 1\n[b]: 2",
        "a: {{ template }}",
        "a: {<<: 1}",
        "base: 1\nb: {<<: base}",
        "a: !Ref b",
        "a: !!python/object/apply:os.getcwd []",
        "a: !!set [b]",
    ],
)
def test_a_fault_is_placed_where_pyyaml_places_it(text):
    with pytest.raises(yaml.MarkedYAMLError) as theirs:
        list(yaml.load_all(text, yaml.CSafeLoader))
    mark = theirs.value.problem_mark
    with pytest.raises(FormatError, match=f"^line {mark.line + 1}, column {mark.column + 1}: "):
        yaml_text.load_all(text)


@pytest.mark.parametrize("scalar", ["2024-13-45", "!!bool maybe", "!!int ''", "!!timestamp x"])
def test_a_scalar_that_is_not_of_its_type_is_placed(scalar):
    with pytest.raises(FormatError, match=r"^line 2, column 4: .*quote it"):
        yaml_text.load(f"a: 1\nb: {scalar}")


def test_signs_that_yaml_reserves_are_text_where_they_are_values():
    assert yaml_text.load("args: [test, a, =, <<]") == {"args": ["test", "a", "=", "<<"]}


def test_a_second_merge_key_adds_to_the_first():
    assert yaml_text.load("{<<: {x: 1, y: 1}, <<: {y: 2}}") == {"x": 1, "y": 2}


def test_a_repeated_scalar_can_have_an_anchor_and_a_repeated_date_is_not_shared():
    assert yaml_text.load("[x, &a x, *a]") == ["x", "x", "x"]
    assert "*" not in yaml.safe_dump(yaml_text.load("[2024-05-01, 2024-05-01]"))
