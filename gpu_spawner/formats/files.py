"""Objects from files: multi-document YAML, JSON, or a List as kubectl prints it."""

import json
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from gpu_spawner.formats.kind import MAX_NESTING, TOO_DEEP, FormatError, Json, Kind, Object, convert
from gpu_spawner.formats.snapshot import KINDS, Source
from gpu_spawner.formats.yaml_text import ObjectLoader, load_all

R = TypeVar("R")

MAX_BYTES = 128 * 2**20
_SHARED_GROUP = "workload.codeflare.dev"


@dataclass(frozen=True, slots=True)
class Document:
    place: str  # the file and the position in it
    body: Json

    @property
    def kind(self) -> str:
        return str(self.body["kind"])

    @property
    def name(self) -> str:
        meta = self.body.get("metadata")
        return str(meta.get("name") or "") if isinstance(meta, dict) else ""

    def error(self, problem: object) -> FormatError:
        return FormatError(f"{self.place} ({self.kind} {self.name}".rstrip() + f"): {problem}")


def read_content(name: str, stream: IO[bytes]) -> bytes:
    content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise FormatError(f"{name}: it is larger than {MAX_BYTES >> 20} MiB. Split it.")
    return content


def read_documents(name: str, stream: IO[bytes]) -> list[Document]:
    content = read_content(name, stream)
    is_json = name.endswith(".json") and bool(content.strip())
    try:
        loaded = [json.loads(content)] if is_json else load_all(content, ObjectLoader)
    except RecursionError:
        raise FormatError(f"{name}: {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise FormatError(f"{name}: {where}: not valid JSON ({error.msg}).") from None
    except ValueError as error:
        raise FormatError(f"{name}: {error}") from None
    # A List with no items is an answer. No document at all is usually a command that failed.
    if all(body is None for body in loaded):
        raise FormatError(f"{name}: it is empty. Put Kubernetes objects in it, or leave it out.")
    return [
        document
        for number, body in enumerate(loaded, 1)
        if body is not None
        for document in _flattened(f"{name}, document {number}", body, {})
    ]


def _flattened(place: str, body: object, implied: Json, depth: int = 1) -> Iterator[Document]:
    if depth > MAX_NESTING:
        raise FormatError(f"{place.partition(', item')[0]}: {TOO_DEEP}")
    if isinstance(body, list):
        for number, item in enumerate(body, 1):
            yield from _flattened(f"{place}, item {number}", item, implied, depth + 1)
        return
    body = implied | body if isinstance(body, dict) else {}
    kind = str(body.get("kind") or "").strip()
    if not kind:
        raise FormatError(f"{place}: kind is missing. Each document must be a Kubernetes object.")
    if kind.endswith("List") and "items" in body:
        # The items of a typed list, such as a PodList, do not say what they are.
        implied = {"kind": kind.removesuffix("List"), "apiVersion": body.get("apiVersion")}
        yield from _flattened(place, body["items"] or [], implied, depth + 1)
    else:
        yield Document(place, body | {"kind": kind})


class Files(Source):
    """The records in some files. As with `kubectl apply`, the last object of a name wins."""

    def __init__(self, documents: Iterable[Document], kinds: Iterable[Kind[Any]] = KINDS) -> None:
        self._records: dict[Kind[Any], dict[str, Any]] = {kind: {} for kind in kinds}
        self.passed_over: set[str] = set()  # the kinds that have no bearing on us
        for document in documents:
            try:
                if kind := self._kind_of(document):
                    self._add(kind, document)
                else:
                    self.passed_over.add(document.kind)
            except FormatError as error:
                raise document.error(error) from None

    def records(self, kind: Kind[R]) -> Collection[R]:
        return self._records[kind].values()

    def _kind_of(self, document: Document) -> Kind[Any] | None:
        written = str(document.body.get("apiVersion") or "").strip()
        group = written.rpartition("/")[0]
        alike = [
            kind
            for kind in self._records
            if kind.resource.kind.lower() == document.kind.lower()
            and kind.name in ("", document.name)
            and not kind.label
        ]
        for kind in alike:
            # Kueue's AppWrapper shares a group with one of MCAD's, and nothing else.
            same = (
                written == kind.resource.api_version
                if group == _SHARED_GROUP
                else kind.resource.group == group
            )
            if same or not written:
                return kind
        if alike and document.kind.lower() in ("appwrapper", "quotasubtree"):
            known = alike[0].resource.api_version
            raise FormatError(f'apiVersion: "{written}" cannot be read here. Use {known}.')
        return None

    def _add(self, kind: Kind[Any], document: Document) -> None:
        found: Object = convert(document.body, kind.fields)
        if not found.metadata.name:
            raise FormatError("metadata.name is missing. Name the object.")
        record = kind.read(found)
        # In a cluster a bad object is reported and worked round. A file can simply be fixed.
        if fault := getattr(record, "fault", ""):
            raise FormatError(fault.removeprefix(f"{kind.resource.kind} {found.metadata.key}: "))
        if record is not None:
            self._records[kind][found.metadata.key] = record
