"""The same server with its GPUs taken out, in which its user can work while they wait."""

from collections.abc import Iterable
from copy import deepcopy

from gpu_spawner.core.messages import meanwhile
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.formats.k8s.gpu_pod import containers, set_gpus
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.gpu_choices import Trial
from gpu_spawner.hub.options.names import GPU_MEANWHILE
from gpu_spawner.hub.wrappers import Terms
from gpu_spawner.queue.backends.base import Capability

# The reasons to wait for which working meanwhile is offered.
LONG_WAITS = (Outcome.WAITS_FOR_CAPACITY, Outcome.WAITS_FOR_QUOTA, Outcome.NEEDS_SCALE_UP)


def is_asked_for(choices: Choices, asked: Json, options: Json) -> bool:
    """Take the option `gpu_meanwhile` out of `options`, since it is for one start alone."""
    if not choices.owns(GPU_MEANWHILE, options):
        return False
    options.pop(GPU_MEANWHILE, None)
    value = str(asked.get(GPU_MEANWHILE) or False).strip().lower()
    if value not in ("true", "1", "false", "0"):
        raise Refusal(meanwhile.BAD_OPTION)
    return value in ("true", "1")


async def offer(choices: Choices, options: Json) -> Json | None:
    """The spawn page's button, for a choice that would have to wait."""
    light = stripped(choices, choices.base_pod(options)[1])
    found = choices.owns(GPU_MEANWHILE, options) and await trial(choices, light, options)
    if not found or found.verdict.outcome.waits:
        return None
    return {"label": meanwhile.JOIN, "fields": {GPU_MEANWHILE: "true"}}


def stripped(choices: Choices, pod: Json, model_labels: Iterable[str] = ()) -> Json:
    """`model_labels` are those that we added to its selector. The site's own selector stands."""
    pod = deepcopy(dict(pod))
    for container in containers(pod["spec"]):
        set_gpus(container, {}, choices.queue.cluster.settings)
    for label in model_labels:
        (pod["spec"].get("nodeSelector") or {}).pop(label, None)
    return pod


async def trial(choices: Choices, light: Json, options: Json) -> Trial | None:
    """The verdict on a stripped pod, or None if working meanwhile is not on offer.

    Only our dispatcher can hold a turn. A server that is heavy even without its GPUs would have
    to queue for that too.
    """
    if not (choices.spawner.turn_timeout and choices.backend.can(Capability.HELD_OFFERS)):
        return None
    found = await choices.gpus.judge(light, Terms(choices.team(options)))
    return None if found.heavy or found.verdict.outcome.refused else found
