"""The rights that an admin's controls and reservations need, and which of them we lack."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.event import EVENTS
from gpu_spawner.formats.kind import Resource
from gpu_spawner.formats.reservation import RESERVATIONS
from gpu_spawner.kube.client import Client


class Right(NamedTuple):
    verb: str
    resource: Resource
    part: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource.plural}/{self.part}".removesuffix("/")


TO_CONTROL = Right("update", WRAPPERS.resource, "status"), Right("create", EVENTS)
TO_RESERVE = tuple(
    Right(verb, RESERVATIONS.resource) for verb in ("list", "watch", "create", "delete")
)


async def lacking(client: Client, rights: Iterable[Right], namespace: str) -> list[str]:
    return [
        f"{right} in namespace {namespace}"
        for right in rights
        if not await client.may(right.verb, right.resource, namespace, right.part)
    ]
