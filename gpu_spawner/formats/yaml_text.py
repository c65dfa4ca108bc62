"""YAML from people, read by PyYAML within limits that keep a bad file from exhausting memory."""

from typing import Any

import yaml
from yaml.composer import Composer

from gpu_spawner.formats.kind import MAX_NESTING, TOO_DEEP, FormatError

MAX_VALUES = 5_000_000
MAX_ALIASED = 1_000_000  # values that aliases may add to what the text spells out
_CHARACTERS_A_VALUE = 100  # so that a long string counts for what its copies would take up
_MOST_SHARED = 50_000
_TAG = "tag:yaml.org,2002:"


class Loader(Composer, yaml.CSafeLoader):
    """PyYAML's safe loader, with limits. They need its Python composer, as C's has no hook."""

    # YAML 1.1 reserves a bare `=` or `<<`, but kubectl writes those strings so.
    yaml_constructors = yaml.CSafeLoader.yaml_constructors | dict.fromkeys(
        (_TAG + "value", _TAG + "merge"), yaml.CSafeLoader.construct_yaml_str
    )

    def __init__(self, source: str | bytes) -> None:
        yaml.CSafeLoader.__init__(self, source)
        Composer.__init__(self)
        self._depth = self._values = self._aliased = 0
        self._sizes: dict[yaml.Node, int] = {}  # of each anchor's value
        self._shared: dict[object, yaml.Node] = {}

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Leave 1:30 as text, as kubectl does. YAML 1.1 reads it in base 60, as 90."""
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return _TAG + "str" if tag in (_TAG + "int", _TAG + "float") and ":" in value else tag

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event: Any = self.peek_event()
        before = self._values
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            # An anchor has no size until it ends. An alias inside it is a loop, so too large.
            self._count(aliased=self._sizes.get(node, MAX_ALIASED + 1))
            return node
        if event.anchor in self.anchors:
            raise _error(f"second occurrence of the anchor &{event.anchor}", event)
        if isinstance(event, yaml.ScalarEvent):
            self._count(len(event.value) // _CHARACTERS_A_VALUE)
            node = self._compose_scalar(event, parent, index)
        else:
            self._depth += 1
            self._count()
            node = super().compose_node(parent, index)
            self._depth -= 1
        if event.anchor:
            self._sizes[node] = self._values - before
        return node

    def _compose_scalar(self, event: Any, parent: yaml.Node | None, index: Any) -> Any:
        """Share one node among equal values. A large file is mostly repeats, at 350 bytes each."""
        # PyYAML merges mappings by the identity of their keys, and places a bad `<<` by its value.
        if index is None or event.anchor or getattr(index, "tag", "") == _TAG + "merge":
            return super().compose_node(parent, index)
        if shared := self._shared.get(key := (event.value, event.tag, event.implicit)):
            self.get_event()
            return shared
        node: Any = super().compose_node(parent, index)
        # A date that two fields shared would be written out again as an alias.
        if len(self._shared) < _MOST_SHARED and node.tag != _TAG + "timestamp":
            self._shared[key] = node
        return node

    def _count(self, written: int = 0, aliased: int = 0) -> None:
        self._values += 1 + written + aliased
        self._aliased += aliased
        if self._depth > MAX_NESTING:
            raise FormatError(TOO_DEEP)
        if self._aliased > MAX_ALIASED:
            raise FormatError(f"its aliases add more than {MAX_ALIASED:,} values. Use fewer.")
        if self._values > MAX_VALUES:
            raise FormatError(
                f"it has more than {MAX_VALUES:,} values, which is too many to read as YAML. "
                "Give it as JSON, in a file whose name ends in .json."
            )

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Apply each `<<` of a mapping, as kubectl does. PyYAML keeps one of each spelling."""
        for number, (key, _) in enumerate(node.value):
            if key.tag == _TAG + "merge":
                key.value = f"<<{number}"
        super().flatten_mapping(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """Give a position to errors such as month 13, which PyYAML raises without one."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError):
            problem = f"{node.value[:40]!r} is no {node.tag.removeprefix(_TAG)}"
            raise _error(f"{problem}; quote it if it is text", node) from None


class TextLoader(Loader):
    """Leaves every scalar as the string that was written."""

    yaml_implicit_resolvers = {}
    yaml_constructors = {}


class ObjectLoader(Loader):
    """Refuses two Kubernetes objects with no `---` between them, as the first would be lost."""

    def construct_document(self, node: yaml.Node) -> Any:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        if sum(key.value == "kind" for key, _ in pairs) > 1:
            raise _error('this document has "kind" twice; put a line of --- between objects', node)
        return super().construct_document(node)


def load_all(source: str | bytes, loader: type[Loader] = Loader) -> list[Any]:
    try:
        return list(yaml.load_all(source, loader))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        raise FormatError(f"{where}not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise FormatError(f"not valid YAML ({str(error).splitlines()[0]}).") from None
    except RecursionError:  # from a long chain of merges
        raise FormatError(TOO_DEEP) from None


def load(source: str, loader: type[Loader] = Loader) -> Any:
    """Return the one document that is not empty, or None."""
    documents = [document for document in load_all(source, loader) if document not in (None, "")]
    if len(documents) > 1:
        raise FormatError("it holds several YAML documents. Keep one.")
    return documents[0] if documents else None


def _error(problem: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)
