"""YAML from people, within limits that keep a hostile or mistaken file from exhausting memory.

libyaml parses it, and PyYAML says what each scalar means. The values are put together here,
from the parser's events: PyYAML's loader first builds a node and two positions for each value,
which takes many times the memory of the result, and it recurses with no limit.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import yaml

from gpu_spawner.formats.kind import MAX_NESTING, TOO_DEEP, FormatError

MAX_VALUES = 5_000_000
MAX_ALIASED = 1_000_000  # values that aliases may add to what the text spells out
_CHARACTERS_A_VALUE = 100  # so that a long string counts for what its copies would take up
_SCALARS_REMEMBERED = 50_000

_TAG = "tag:yaml.org,2002:"
_MERGE = object()  # stands for the key `<<`


def load_all(source: str | bytes, as_text: bool = False, once: str = "") -> list[Any]:
    """With `as_text`, every scalar stays the string that was written.

    Of two equal keys the later wins, but a document may not repeat the top-level key `once`.
    """
    try:
        return _Reader(source, as_text).documents(once)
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


@dataclass(slots=True)
class _Collection:
    """One whose end has not been read yet."""

    start: Any  # its first event
    seen: int  # how many values came before its own
    items: list[Any] = field(default_factory=list)  # a mapping's keys and values, in turn

    def finished(self, as_text: bool) -> Any:
        is_mapping = isinstance(self.start, yaml.MappingStartEvent)
        value = self._mapping() if is_mapping else self.items
        tag = self.start.tag
        if as_text or tag in (None, "!", _TAG + ("map" if is_mapping else "seq")):
            return value
        if is_mapping and tag == _TAG + "set":
            return set(value)
        is_pairs = not is_mapping and all(isinstance(one, dict) and len(one) == 1 for one in value)
        if is_pairs and tag in (_TAG + "omap", _TAG + "pairs"):
            return [pair for one in value for pair in one.items()]
        raise _invalid(f"could not determine a constructor for the tag {tag!r}", self.start)

    def expects_key(self) -> bool:
        return isinstance(self.start, yaml.MappingStartEvent) and len(self.items) % 2 == 0

    def check(self, value: Any, event: Any) -> None:
        """Whether `value`, which began at `event`, may come next."""
        if self.expects_key() and not isinstance(value, Hashable):
            raise _invalid("found unhashable key", event)
        if self.items and self.items[-1] is _MERGE:
            merged = value if isinstance(value, list) else [value]
            if not all(isinstance(one, dict) for one in merged):
                raise _invalid("expected a mapping or list of mappings for merging", event)

    def check_has_once(self, key: str) -> None:
        if self.expects_key() and self.items[::2].count(key) > 1:
            problem = f'this document has "{key}" twice; put a line of --- between objects'
            raise _invalid(problem, self.start)

    def _mapping(self) -> dict[Any, Any]:
        keys, values = self.items[::2], self.items[1::2]
        own = dict(zip(keys, values, strict=True))
        if own.pop(_MERGE, None) is None:
            return own
        # A mapping's own keys win over merged ones, and in a list the earlier mapping wins.
        merged: dict[Any, Any] = {}
        for key, value in zip(keys, values, strict=True):
            if key is _MERGE:
                for one in reversed(value) if isinstance(value, list) else [value]:
                    merged |= one
        return merged | own


class _Reader:
    """An alias shares its anchor's value, so nothing is expanded, but it counts as a copy would."""

    def __init__(self, source: str | bytes, as_text: bool) -> None:
        self._parser = yaml.CSafeLoader(source)
        self._as_text = as_text
        self._plain: dict[str, Any] = {}  # most scalars in a large file are repeats
        self._anchors: dict[str, tuple[Any, int]] = {}  # each one's value and size
        self._aliased = 0

    def documents(self, once: str) -> list[Any]:
        stream = inner = _Collection(None, 0)
        outer: list[_Collection] = []
        seen = 0
        event: Any
        for event in iter(self._parser.get_event, None):
            seen += 1
            if seen > MAX_VALUES:
                raise FormatError(
                    f"it has more than {MAX_VALUES:,} values, which is too many to read as YAML. "
                    "Give it as JSON, in a file whose name ends in .json."
                )
            if isinstance(event, yaml.ScalarEvent):
                value = self._scalar(event, inner)
                size = 1 + len(event.value) // _CHARACTERS_A_VALUE
                seen += size - 1
                if event.anchor:
                    self._define(event, value, size)
            elif isinstance(event, yaml.CollectionStartEvent):
                outer.append(inner)
                if len(outer) > MAX_NESTING:
                    raise FormatError(TOO_DEEP)
                inner = _Collection(event, seen)
                if event.anchor:
                    # An alias to a collection that is still open would be a loop: too large.
                    self._define(event, None, MAX_ALIASED + 1)
                continue
            elif isinstance(event, yaml.CollectionEndEvent):
                if once and len(outer) == 1:
                    inner.check_has_once(once)
                event, value = inner.start, inner.finished(self._as_text)
                if event.anchor:
                    self._anchors[event.anchor] = value, seen - inner.seen
                inner = outer.pop()
            elif isinstance(event, yaml.AliasEvent):
                value, size = self._alias(event)
                seen += size
            else:  # between documents
                self._anchors.clear()
                continue
            items = inner.items
            if isinstance(value, (dict, list, set)) or (items and items[-1] is _MERGE):
                inner.check(value, event)
            items.append(value)
        return stream.items

    def _scalar(self, event: Any, within: _Collection) -> Any:
        text, plain = event.value, event.implicit[0]
        if plain and text in self._plain:
            return self._plain[text]
        if self._as_text:
            return text
        tag = event.tag
        if tag in (None, "!"):
            tag = self._parser.resolve(yaml.ScalarNode, text, event.implicit)  # type: ignore[no-untyped-call]
        if tag == _TAG + "merge":
            return _MERGE if within.expects_key() and not event.anchor else text
        # YAML 1.1 reserves a bare `=`, but kubectl writes it for that string.
        value = text if tag in (_TAG + "str", _TAG + "value") else self._construct(tag, event)
        # A date that two fields shared would be written out again as an alias.
        if plain and len(self._plain) < _SCALARS_REMEMBERED and not isinstance(value, date):
            self._plain[text] = value
        return value

    def _construct(self, tag: str, event: Any) -> Any:
        node = yaml.ScalarNode(tag, event.value, event.start_mark, event.end_mark)
        try:
            return self._parser.construct_document(node)
        except (ValueError, LookupError, AttributeError, OverflowError):
            problem = f"{event.value[:40]!r} is no {tag.removeprefix(_TAG)}; quote it if it is text"
            raise _invalid(problem, event) from None

    def _define(self, event: Any, value: Any, size: int) -> None:
        if event.anchor in self._anchors:
            raise _invalid(f"second occurrence of the anchor &{event.anchor}", event)
        self._anchors[event.anchor] = value, size

    def _alias(self, event: Any) -> tuple[Any, int]:
        if event.anchor not in self._anchors:
            raise _invalid("found undefined alias", event)
        value, size = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            raise FormatError(f"its aliases add more than {MAX_ALIASED:,} values. Use fewer.")
        return value, size


def _invalid(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
