"""What every kind of object has in common, and how its JSON is decoded, checked and bounded."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

import msgspec

from gpu_spawner.core.model.resources import Resources, parse_amount

Json = dict[str, Any]
# YAML turns an unquoted 4 or true into a number or a boolean, where Kubernetes means text.
Scalar = str | int | float | bool
Quantities = dict[str, str | int | float]

# Kubernetes keeps counts, priorities and seconds in 32 bits. As a time, this is 68 years.
MAX_INT = 2**31 - 1
MIN_INT = -(2**31)
MAX_REPLICAS = 10_000
MAX_CONTAINERS = 100
MAX_NESTING = 100
TOO_DEEP = f"it nests more than {MAX_NESTING} levels deep. Flatten it."
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?)?")
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')

R = TypeVar("R")
T = TypeVar("T")


class FormatError(ValueError):
    """Says which field is wrong and how to fix it."""


class FieldError(FormatError):
    """Keeps a spec's field apart, so that a command or a form can give it its own name."""

    def __init__(self, field: str, problem: object) -> None:
        super().__init__(f"spec.{field}: {problem}")
        self.field, self.problem = field, str(problem)


class Fields(msgspec.Struct, rename="camel", kw_only=True, gc=False):
    """The base of every decoded type. Only the listed fields are decoded, so lists are cheap."""


class Owner(Fields):
    kind: str = ""
    name: str = ""
    uid: str = ""


class Meta(Fields):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: Scalar = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int = 0
    labels: dict[str, Scalar] = {}
    annotations: dict[str, Scalar] = {}
    owner_references: list[Owner] = []

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def for_update(self) -> Json:
        """The metadata for a write that is to fail if the object has changed since it was read."""
        version = self.resource_version
        return {"namespace": self.namespace, "name": self.name, "resourceVersion": version}

    def label(self, key: str) -> str:
        return text(self.labels.get(key, ""))

    def annotation(self, key: str) -> str:
        return text(self.annotations.get(key, ""))


class Object(Fields):
    metadata: Meta = msgspec.field(default_factory=Meta)


class Condition(Fields):
    type: str = ""
    status: Scalar = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None

    @property
    def true(self) -> bool:
        return self.status in ("True", True)


@dataclass(frozen=True, slots=True)
class Resource:
    """Where objects of one kind live in the API."""

    api_version: str
    kind: str
    plural: str = ""  # if it is not the regular one
    namespaced: bool = True

    def __post_init__(self) -> None:
        regular = self.kind.lower() + ("es" if self.kind.endswith("s") else "s")
        object.__setattr__(self, "plural", self.plural or regular)

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def manifest(self, metadata: Json, **fields: object) -> Json:
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, **fields}

    def owner_reference(self, name: str, uid: str) -> Json:
        return {
            "apiVersion": self.api_version,
            "kind": self.kind,
            "name": name,
            "uid": uid,
            "controller": True,
        }

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> list[str]:
        scope = ["namespaces", namespace] if namespace and self.namespaced else []
        parts = ["apis" if self.group else "api", *self.api_version.split("/"), *scope, self.plural]
        return [*parts, *filter(None, (name, subresource))]


@dataclass(frozen=True, eq=False)
class Kind(Generic[R]):
    """How objects of one kind become records, whether they come from the API or from a file."""

    resource: Resource
    fields: type[Object]
    read: Callable[[Any], R | None]  # None for an object that has no bearing on us
    # A record that stands for an unreadable object, for kinds where dropping one would do harm.
    salvage: Callable[[Json, str], R] | None = None
    name: str = ""  # if only the object of this name is meant
    label: str = ""  # if only the objects with this label are
    selector: str = ""  # or only those that this field selector matches
    narrows: bool = False  # if it may not be read everywhere, our own namespace will do
    optional: bool = False  # most clusters lack it, so failing to read it is no warning
    binds: bool = False  # work waits while it is refused, so find out if there is such a kind

    def from_json(self, document: Json) -> R:
        """Return the record of an object, for a kind in which every object has one."""
        record = self.read(convert(document, self.fields))
        assert record is not None
        return record

    def also_in(self, api_version: str) -> "Kind[R]":
        """Return the same format under another API version, which most clusters lack."""
        return replace(
            self, resource=replace(self.resource, api_version=api_version), optional=True
        )


def decode_json(text: str | bytes | msgspec.Raw, into: type[T]) -> T:
    """Decode JSON from the API server, which may nest deeper than Python can recurse.

    One such object must not make a whole list unreadable, and so stop everybody's queue.
    """
    try:
        return msgspec.json.decode(text, type=into)
    except RecursionError:
        # Cut it off at twice the limit. That can be decoded, yet is still too deep to be accepted,
        # so the object is reported as too deep and not read with parts missing.
        return msgspec.json.decode(pruned_json(text, 2 * MAX_NESTING), type=into)


def pruned_json(text: str | bytes | msgspec.Raw, levels: int) -> bytes:
    """Return the JSON with `null` in place of whatever lies more than `levels` deep."""
    whole, kept = text.encode() if isinstance(text, str) else bytes(text), []
    depth = start = 0
    for token in _STRING_OR_BRACKET.finditer(whole):
        if token[0] in b"[{":
            depth += 1
            if depth == levels + 1:
                kept += [whole[start : token.start()], b"null"]
        elif token[0] in b"]}":
            if depth == levels + 1:
                start = token.end()
            depth -= 1
    return b"".join([*kept, whole[start:]])


def convert(value: object, into: type[T], where: str = "") -> T:
    """Check plain data against `into`. As in the API server, a blank field counts as absent."""
    try:
        return msgspec.convert(without_blanks(value), into, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `")
        field = (where + path.rpartition("$")[2].rstrip("`")).lstrip(".")
        raise FormatError(f"{field}: {problem}." if field else f"{problem}.") from None
    except FormatError as error:
        raise FormatError(f"{where}: {error}" if where else error) from None


def without_blanks(value: Any, depth: int = 1) -> Any:
    """Return a copy with no nulls. It checks the depth, so later code may safely recurse on it."""
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_NESTING:
        raise FormatError(TOO_DEEP)
    if isinstance(value, dict):
        return {text(k): without_blanks(v, depth + 1) for k, v in value.items() if v is not None}
    return [without_blanks(item, depth + 1) for item in value if item is not None]


def text(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_label_value(value: str) -> bool:
    return bool(_LABEL_VALUE.fullmatch(value))


def texts(values: Mapping[str, Scalar]) -> dict[str, str]:
    return {key: text(value) for key, value in values.items()}


def seconds(moment: datetime | None) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment else 0


def micro_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def amounts(quantities: Quantities, where: str) -> Resources:
    found = {}
    for resource, quantity in quantities.items():
        try:
            found[resource] = parse_amount(resource, quantity)
        except ValueError as error:
            raise FormatError(f"{where}.{resource}: {error}") from None
    return Resources(found)


def bounded(number: int, where: str, least: int = 0, most: int = MAX_INT) -> int:
    """Return a number that a tenant wrote in the field `where`, or raise if it is out of range."""
    if not least <= number <= most:
        # Python refuses to print a number of some thousands of digits.
        shown = number if number.bit_length() <= 64 else "the number"
        raise FormatError(f"{where}: {shown} is out of range. Write {least} to {most}.")
    return number


def replicas(count: int, where: str) -> int:
    return bounded(count, where, most=MAX_REPLICAS)


def clamped(number: float, least: int = 0, most: int = MAX_INT) -> int:
    """Return the nearest number in range, for one that it is too late to refuse."""
    return int(max(least, min(most, number)))
