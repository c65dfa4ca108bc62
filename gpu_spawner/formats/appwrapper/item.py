"""Any object that a wrapper created, reduced to its owner, its conditions and its size."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from gpu_spawner.core.model.resources import Resources
from gpu_spawner.formats.appwrapper import kinds, templates
from gpu_spawner.formats.appwrapper.part import Part
from gpu_spawner.formats.k8s.pod import TEAMS_ANNOTATION, UID_ANNOTATION, WRAPPER_LABEL
from gpu_spawner.formats.kind import (
    Condition,
    Fields,
    FormatError,
    Kind,
    Meta,
    Object,
    Resource,
    convert,
    without_blanks,
)

# A Volcano Job's conditions have no type. It has a phase instead.
_PHASES = {"Completed": "complete", "Failed": "failed"}


class _Status(Fields):
    conditions: list[Condition] = []
    state: Any = None


class _Item(Object):
    spec: Any = None
    status: _Status = msgspec.field(default_factory=_Status)


@dataclass(frozen=True, slots=True)
class Created:
    owner: str  # its wrapper's key
    wrapper_uid: str
    conditions: frozenset[str]  # the types of those that are true, in lower case
    # The most that its pods can now take. None if an edit has left it without a limit, or has
    # taken our marks off its pods.
    largest: Resources | None


def _read(resource: Resource, item: _Item) -> Created:
    meta, state = item.metadata, item.status.state
    true = {found.type.lower() for found in item.status.conditions if found.true}
    if resource.group == "batch.volcano.sh" and isinstance(state, dict):
        true.add(_PHASES.get(str(state.get("phase")), ""))
    manifest = {"apiVersion": resource.api_version, "kind": resource.kind, "spec": item.spec}
    largest = None
    with suppress(FormatError):
        largest = _largest(Part(without_blanks(manifest)), meta)
    owner = f"{meta.namespace}/{meta.label(WRAPPER_LABEL)}"
    return Created(owner, meta.annotation(UID_ANNOTATION), frozenset(true - {""}), largest)


def _largest(manifest: Part, meta: Meta) -> Resources | None:
    if not kinds.is_known(manifest) or templates.confinement(manifest):
        return None
    # Only Kubernetes' own kinds are sure to keep the metadata of their pod templates.
    if templates.size_field(manifest.fields):
        pods = convert((manifest / "spec" / "template").fields, Object).metadata
        if _marks(pods) != _marks(meta):
            return None
    return kinds.largest(kinds.pods_of(manifest))


def _marks(meta: Meta) -> tuple[str, ...]:
    return meta.label(WRAPPER_LABEL), *map(meta.annotation, (UID_ANNOTATION, TEAMS_ANNOTATION))


def item_kind(resource: Resource) -> Kind[Created]:
    return Kind(resource, _Item, lambda item: _read(resource, item), label=WRAPPER_LABEL)
