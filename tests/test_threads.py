import asyncio
import concurrent.futures
import threading

import pytest

from gpu_spawner import threads
from gpu_spawner.queue import connect
from tests.support.waiting import soon


def raises(error):
    raise error


@pytest.mark.parametrize(
    "error", [StopIteration, asyncio.CancelledError, concurrent.futures.CancelledError]
)
async def test_what_asyncio_would_lose_reaches_the_caller_as_an_error(error):
    with pytest.raises(RuntimeError, match=error.__name__) as raised:
        await asyncio.wait_for(threads.in_thread(raises, error), 30)
    assert isinstance(raised.value.__cause__, error)


async def test_a_worker_that_raises_stop_iteration_fails_and_the_next_is_answered(cluster):
    async with connect(cluster.kubeconfig) as queue:
        with pytest.raises(RuntimeError, match="StopIteration"):
            await asyncio.wait_for(queue.worker.run(next, iter(())), 30)
        assert await queue.worker.run(next, iter("a")) == "a"


async def test_a_call_is_on_record_until_its_thread_ends_even_if_its_caller_has_gone():
    calls, finish = {}, threading.Event()
    with threads.recording(calls):
        caller = asyncio.create_task(threads.in_thread(finish.wait, 30))
    await soon(lambda: calls)
    caller.cancel()
    await asyncio.wait([caller])
    assert calls
    finish.set()
    await soon(lambda: not calls)
