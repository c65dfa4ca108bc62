"""Running a command against the cluster, with failures as one line and no traceback."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import click

from gpu_spawner.cli.output import BadInput
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.credentials import NoCluster
from gpu_spawner.queue import Queue, QueueError, connect
from gpu_spawner.queue.backends.base import Submission

T = TypeVar("T")


def run_with_queue(work: Callable[[Queue], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with connect() as queue:
            return await work(queue)

    return _run(connected())


def run_server(server: Coroutine[Any, Any, None], host: str, port: int | None) -> None:
    try:
        _run(server)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on {host}:{port} ({error.strerror}). Use another --port."
        ) from None


def _run(work: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(work)
    except (NoCluster, QueueError) as error:
        raise click.ClickException(str(error)) from None
    except ApiError as error:
        raise click.ClickException(error.advice) from None


async def submissions_called(queue: Queue, name: str, namespace: str) -> list[Submission]:
    """Return what a command's NAME means: a wrapper, or a user's. With no namespace, in any."""
    submissions = [one for one in queue.submissions() if namespace in ("", one.meta.namespace)]
    if found := [one for one in submissions if name in _names(one.workload)]:
        return found
    backend = await queue.selection.choose(namespace or queue.cluster.client.namespace)
    if not backend.queues or (backend.refusal and not submissions):
        raise click.ClickException("No queue can be read. Run `gpu-spawner doctor`.")
    known = (known for one in submissions for known in _names(one.workload))
    fix = suggest(name, known) or " `gpu-spawner status` lists what there is."
    raise BadInput(f'No wrapper or queued user is called "{name}".{fix}')


def _names(workload: Workload) -> set[str]:
    return {workload.name, workload.key, workload.submitter.user} - {""}
