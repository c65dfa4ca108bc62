"""Ending the wait for GPUs that were only remembered, once it is clear that no machine comes."""

import asyncio
from collections.abc import Coroutine

from gpu_spawner.core.model.gpu_need import GpuNeed
from gpu_spawner.hub import metrics, wrappers
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import no_machine
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.no_machine import Hope

_LOOK_AGAIN = 1


async def unless_in_vain(
    placing: Coroutine[None, None, None], choices: Choices, hope: Hope | None
) -> None:
    """Wait until the pod has a node. With a `hope`, this may raise `NoMachine` instead."""
    count, need = choices.chosen_gpus(choices.spawner.user_options)
    needs_a_machine = count and choices.gpus.needs_a_machine(need)
    await (_watch(placing, choices, hope, need) if hope and needs_a_machine else placing)
    if needs_a_machine:
        no_machine.forget()


async def _watch(
    placing: Coroutine[None, None, None], choices: Choices, hope: Hope, need: GpuNeed
) -> None:
    task = asyncio.create_task(placing)
    try:
        while not task.done():
            await asyncio.wait([task], timeout=_LOOK_AGAIN)
            await choices.look_again()
            # Once there is a node, what it waits for is its turn.
            if choices.gpus.needs_a_machine(need) and _is_over(task, choices, hope):
                hope.give_up()
                raise no_machine.NoMachine
        task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])


def _is_over(placing: asyncio.Task[None], choices: Choices, hope: Hope) -> bool:
    if placing.done():
        error = placing.exception()
        return isinstance(error, Refusal) and error.outcome == metrics.TIMED_OUT and hope.was_tried
    ticket = wrappers.find(choices.spawner, choices.queue)
    return bool(ticket and hope.is_lost(choices.queue, ticket))
