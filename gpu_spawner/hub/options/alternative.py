"""What the spawn page offers in one click, in place of a choice that must wait or cannot run."""

from gpu_spawner.core.messages import gpu_choice, phrases
from gpu_spawner.core.model.verdict import Outcome, Reserved
from gpu_spawner.core.scheduling.preview import longest_to_start_now
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import DURATION, GPU, GPU_MEMORY, GPU_MODEL, PROFILE, TEAM
from gpu_spawner.queue.backends.base import Capability

# Each alternative costs a verdict, so the number that are tried is bounded to keep a preview quick.
_MOST_ALTERNATIVES = 24


async def shorter(choices: Choices, options: Json) -> Json | None:
    """The same server, for the longest time that would let it start now."""
    backend = choices.backend
    # Short work passes because of the estimates and the reservations that it leaves standing.
    if not backend.can(Capability.ESTIMATES):
        return None
    longest = 0
    for trial in await choices.trials(options):
        limited = choices.time_limit(options) or isinstance(trial.verdict.obstacle, Reserved)
        if limited and trial.verdict.outcome.waits:
            line = await backend.line(trial.workload.namespace, trial.workload)
            found = await backend.forecast.run(longest_to_start_now, line, trial.workload)
            longest = max(longest, found or 0)
    if not longest:
        return None
    return {
        "message": gpu_choice.could_start_now(longest),
        "label": f"Start now for {phrases.duration(longest)}",
        "fields": {DURATION: longest},
    }


async def nearest(choices: Choices, options: Json) -> Json | None:
    """The first change to the options that would start now, preferring one that keeps a GPU.

    Where quota refuses the choice, another model that must wait is better than no GPU.
    """
    changes = list(choices.alternatives(options))
    without_gpu = None
    # The last change is tried even beyond the bound, because it is the one that drops the GPUs.
    for change in changes[:_MOST_ALTERNATIVES] + changes[_MOST_ALTERNATIVES:][-1:]:
        trial = await choices.trial(options | change)
        if trial.verdict.outcome is Outcome.STARTS_NOW:
            if trial.heavy:
                return _described("Start now", choices, options, change)
            without_gpu = without_gpu or change
    if (await choices.trial(options)).verdict.outcome is Outcome.OVER_QUOTA:
        count, _ = choices.chosen_gpus(options)
        for change in choices.models_instead(options, count):
            if not (await choices.trial(options | change)).verdict.outcome.refused:
                return _described("Join the line", choices, options, change)
    return without_gpu and _described("Start now", choices, options, without_gpu)


def _described(action: str, choices: Choices, options: Json, change: Json) -> Json:
    """The label of the button that offers this change, and the form fields that it sets."""
    profile = choices.profile(options | change) or {}
    name, value = next(iter(change.items()))
    fields = change
    if name in profile_list.options_of(profile):
        what = f"with {profile_list.options_of(profile)[name]['choices'][value]['display_name']}"
        fields = {f"profile-option-{profile['slug']}--{name}": value}
    elif name == PROFILE:
        what = f'with "{profile["display_name"]}"'
    elif name == TEAM:
        what = f"as team {value}"
    elif offer := choices.gpus.offer(change.get(GPU_MODEL)):
        title = gpu_choice.with_memory(offer.model) if GPU_MEMORY in change else offer.model.title
        what = f"with {change[GPU]} {title}"
    else:
        what = "without a GPU"
    return {"label": f"{action} {what}", "fields": fields}
