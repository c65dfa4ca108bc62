"""A map inside a manifest of any kind, which knows its path so that an error can name the field."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gpu_spawner.core.model.resources import PODS, is_extended
from gpu_spawner.core.model.workload import PodSet
from gpu_spawner.formats.bounds import replicas
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import FormatError, Json, Object, convert

T = TypeVar("T")


class Uncounted(FormatError):
    """Raised for an object whose own fields do not say how much of `resource` it will take."""

    def __init__(self, message: str, resource: str = PODS) -> None:
        super().__init__(message)
        self.resource = resource


@dataclass(frozen=True, slots=True)
class Pods:
    """Identical pods of one object."""

    first: PodSet  # those that it starts with
    most: int  # how many it may grow to by itself
    open_ended: Uncounted | None = None  # why there may be more than that

    def times(self, copies: int) -> "Pods":
        done = self.first.completions
        first = replace(
            self.first, count=self.first.count * copies, completions=done and done * copies
        )
        return replace(self, first=first, most=self.most * copies)


@dataclass(frozen=True, slots=True)
class Part:
    fields: Json
    path: str = ""

    def __bool__(self) -> bool:
        return bool(self.fields)

    def __truediv__(self, key: str) -> "Part":
        """The map under this key, which is empty if there is none."""
        found = self.fields.get(key, {})
        return Part(found if isinstance(found, dict) else self.get(key, {}), f"{self.path}.{key}")

    def get(self, key: str, default: T) -> T:
        return convert(self.fields.get(key, default), type(default), f"{self.path}.{key}")

    def each(self, key: str) -> Iterator["Part"]:
        for index, entry in enumerate(self.get(key, list[Any]())):
            path = f"{self.path}.{key}[{index}]"
            yield Part(convert(entry, Json, path), path)

    def count(self, key: str, default: int) -> int:
        return replicas(self.get(key, default), f"{self.path}.{key}")

    def pods(self, count: int, most: int = 0, completions: int | None = None) -> Pods:
        """Of a pod template."""
        # Its metadata is written to after admission, when it is too late to refuse.
        convert(self.fields, Object, self.path)
        spec = self / "spec"
        typed = convert(spec.fields, PodSpec, spec.path)
        first = replace(typed.pod_set(spec.path), count=count, completions=completions)
        return Pods(first, max(count, most))


def has_devices(pods: Pods) -> bool:
    return bool(pods.first.device_claims) or any(map(is_extended, pods.first.requests))


def up_to(pods: Pods, most: int | None, field: str) -> Pods:
    """Pods that scale themselves, as far as `field` allows. None stands for no limit."""
    if most is not None:
        return replace(pods, most=max(pods.most, most))
    if has_devices(pods):
        device = pods.first.requests.scarcest_first()[0]
        why = Uncounted(f"{field}: it could grow without limit. Write the most it needs", device)
        return replace(pods, open_ended=why)
    return pods
