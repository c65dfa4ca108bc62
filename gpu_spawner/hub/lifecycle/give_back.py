"""Giving back the GPUs of a running server, which goes on without them."""

from typing import Any

from gpu_spawner.core.messages import running
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.lifecycle import restart
from gpu_spawner.hub.lifecycle.account_records import Action, Answer, Gpus
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import DURATION, GPU, GPU_MEMORY, GPU_MODEL, PROFILE
from gpu_spawner.hub.templating import page_url


def action(spawner: SpawnerBase, gpus: Gpus) -> Action:
    return Action.on(spawner, "give-back", running.give_back(gpus.count), running.GIVE_BACK_CONFIRM)


async def give_back(handler: Any, spawner: SpawnerBase) -> Answer:
    options = dict(spawner.user_options or {})
    await restart.stop(handler, spawner)
    spawner = spawner.user.spawners[spawner.name]
    if (without := await options_without_gpus(spawner, options)) is None:
        return Answer(running.ONLY_WITH_GPUS, page_url(spawner, "spawn"))
    return Answer(running.GIVEN_BACK, await restart.restart(handler, spawner, without))


async def options_without_gpus(spawner: SpawnerBase, options: Json) -> Json | None:
    """The options nearest to these that have no GPU. None if the site offers none.

    Where GPUs come with a profile or one of its options, that is another choice from the list.
    The server must be stopped, because a start writes its GPUs into the spawner's traits.
    """
    await spawner.run_auth_state_hook(await spawner.user.get_auth_state())
    choices = await Choices.load(spawner)
    present = (await choices.resolve({}, options)).options
    ours = [name for name in (GPU_MODEL, GPU_MEMORY, DURATION) if choices.owns(name, present)]
    bare = {name: value for name, value in present.items() if name not in ours}
    none = {GPU: 0} if choices.chooses_gpus and choices.owns(GPU, present) else {}
    profile = choices.profile(present)
    nearest_first = [
        bare | none,
        *(
            bare | none | {name: str(key)}
            for name, option in profile_list.options_of(profile).items()
            for key in option.get("choices", {})
        ),
        *({PROFILE: other["slug"]} | none for other in choices.profiles if other is not profile),
    ]
    for candidate in nearest_first:
        try:
            trial = await choices.trial(candidate)
        except Refusal:
            continue
        gpus = choices.queue.cluster.settings.gpus(trial.workload.demand)
        # The present options may get GPUs from a hook, which a preview cannot see.
        if not (gpus or trial.verdict.outcome.refused) and candidate != present:
            return candidate
    return None
