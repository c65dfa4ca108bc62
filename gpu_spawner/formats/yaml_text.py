"""YAML from people, within limits that keep a hostile or mistaken file from exhausting memory."""

from typing import Any

import yaml

from gpu_spawner.formats.kind import MAX_NESTING, TOO_DEEP, FormatError

MAX_VALUES = 5_000_000  # each takes some hundred bytes while it is read
MAX_ALIASED = 1_000_000  # values that aliases may add to what the text spells out
_CHARACTERS_A_VALUE = 100  # so that a long string counts for what its copies would take up


def load_all(source: str | bytes, as_text: bool = False) -> list[Any]:
    """With `as_text`, every scalar stays the string that was written."""
    try:
        _check_limits(source)
        return list(yaml.load_all(source, yaml.CBaseLoader if as_text else yaml.CSafeLoader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise FormatError(f"{where}not valid YAML ({error.problem}).") from None
    except FormatError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise FormatError(f"not valid YAML ({str(error).splitlines()[0]}).") from None


def load(source: str, as_text: bool = False) -> Any:
    documents = [document for document in load_all(source, as_text) if document not in (None, "")]
    if len(documents) > 1:
        raise FormatError("it holds several YAML documents. Keep one.")
    return documents[0] if documents else None


def _check_limits(source: str | bytes) -> None:
    """Walk the parser's events, which takes no recursion and expands nothing."""
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    seen = aliased = 0
    for event in yaml.parse(source, yaml.CSafeLoader):
        seen += 1
        if isinstance(event, yaml.ScalarEvent):
            seen += len(event.value) // _CHARACTERS_A_VALUE
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_A_VALUE
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, seen))
            # An alias to a collection that is still open would be a loop, so count it as too large.
            sizes[event.anchor] = MAX_ALIASED + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = seen - start
        elif isinstance(event, yaml.AliasEvent):
            seen += sizes.get(event.anchor, 0)
            aliased += sizes.get(event.anchor, 0)
        if len(unclosed) > MAX_NESTING:
            raise FormatError(TOO_DEEP)
        if aliased > MAX_ALIASED:
            raise FormatError(f"its aliases add more than {MAX_ALIASED:,} values. Use fewer.")
        if seen > MAX_VALUES:
            raise FormatError(
                f"it has more than {MAX_VALUES:,} values, which is too many to read as YAML. "
                "Give it as JSON, in a file whose name ends in .json."
            )
