import json

from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.formats import kind

TEXT = st.text('[]{}"\\x', max_size=4)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def cut(value, levels):
    if isinstance(value, str):
        return value
    if not levels:
        return None
    if isinstance(value, list):
        return [cut(item, levels - 1) for item in value]
    return {key: cut(item, levels - 1) for key, item in value.items()}


@given(VALUES, st.integers(0, 3))
def test_pruning_takes_what_is_too_deep_and_is_not_misled_by_strings(value, levels):
    assert json.loads(kind.pruned_json(json.dumps(value).encode(), levels)) == cut(value, levels)


def test_what_lies_beside_a_value_that_is_too_deep_is_still_read():
    text = b'{"deep": %s, "name": "kept"}' % (b"[" * 100_000 + b"]" * 100_000)
    assert kind.decode_json(text, dict)["name"] == "kept"
