"""Failures as one line and an exit status, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.credentials import NoCluster
from gpu_spawner.queue import Queue, QueueError
from gpu_spawner.queue.backends.base import Submission


# WAS Failures as one line and an exit status, with no traceback.
class BadInput(click.ClickException):
    exit_code = 2


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise BadInput(str(error)) from None
    except (NoCluster, QueueError) as error:
        raise click.ClickException(str(error)) from None
    except ApiError as error:
        raise click.ClickException(error.advice) from None


def cannot_listen(host: str, port: int | None, error: OSError) -> click.ClickException:
    return click.ClickException(
        f"Cannot listen on {host}:{port} ({error.strerror}). Use another --port."
    )


# WAS Finding the requests that a command's NAME stands for: a wrapper's, or a user's.
async def submissions_called(queue: Queue, name: str, namespace: str) -> list[Submission]:
    """At least one. With no namespace, they may be in any."""
    submissions = [one for one in queue.submissions() if namespace in ("", one.meta.namespace)]
    if found := [submission for submission in submissions if name in _names(submission)]:
        return found
    backend = await queue.selection.choose(namespace or queue.cluster.client.namespace)
    if not backend.queues or (backend.refusal and not submissions):
        raise click.ClickException("No queue can be read. Run `gpu-spawner doctor`.")
    known = (known for submission in submissions for known in _names(submission))
    fix = suggest(name, known) or " `gpu-spawner status` lists what there is."
    raise BadInput(f'No wrapper or queued user is called "{name}".{fix}')


def _names(submission: Submission) -> set[str]:
    return {
        submission.workload.name,
        submission.workload.key,
        submission.workload.submitter.user,
    } - {""}
