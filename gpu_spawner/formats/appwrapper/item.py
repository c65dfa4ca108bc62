"""Any object that a wrapper created, reduced to its owner and its conditions."""

from dataclasses import dataclass

import msgspec

from gpu_spawner.formats.k8s.pod import UID_ANNOTATION, WRAPPER_LABEL
from gpu_spawner.formats.kind import Condition, Fields, Kind, Object, Resource


class _Status(Fields):
    conditions: list[Condition] = []


class _Item(Object):
    status: _Status = msgspec.field(default_factory=_Status)


@dataclass(frozen=True, slots=True)
class Created:
    owner: str  # its wrapper's key
    wrapper_uid: str
    conditions: frozenset[str]  # the types of those that are true, in lower case


def _read(item: _Item) -> Created:
    true = frozenset(found.type.lower() for found in item.status.conditions if found.true)
    meta = item.metadata
    owner = f"{meta.namespace}/{meta.label(WRAPPER_LABEL)}"
    return Created(owner, meta.annotation(UID_ANNOTATION), true)


def item_kind(resource: Resource) -> Kind[Created]:
    return Kind(resource, _Item, _read, label=WRAPPER_LABEL)
