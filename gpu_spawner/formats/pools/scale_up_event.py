"""The Events in which an autoscaler answers a pending pod."""

from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from gpu_spawner.formats.k8s.event import EVENTS
from gpu_spawner.formats.kind import Kind, Object, Owner

# cluster-autoscaler's two answers, and Karpenter's one. Each says whether a machine is coming.
_REASONS = {"TriggeredScaleUp": True, "NotTriggerScaleUp": False, "Nominated": True}


@dataclass(frozen=True, slots=True, order=True)
class Answer:
    version: int  # a repeated Event is updated in place, so this orders them
    pod_uid: str
    offered: bool


class _Event(Object):
    reason: str = ""
    involved_object: Owner = msgspec.field(default_factory=Owner)


def _read(event: _Event) -> Answer:
    version = int(event.metadata.resource_version)
    return Answer(version, event.involved_object.uid, _REASONS[event.reason])


def last_words(answers: Iterable[Answer]) -> dict[str, bool]:
    """Whether each pod was last offered a machine or declined, by its uid."""
    return {answer.pod_uid: answer.offered for answer in sorted(answers)}


# A field selector cannot say "or", and there are far too many other Events to watch them all.
ANSWERS = tuple(Kind(EVENTS, _Event, _read, selector=f"reason={reason}") for reason in _REASONS)
