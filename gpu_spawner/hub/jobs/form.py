"""The form of "Run in the background": the spawn page's choices for a job, and their verdict.

It is data, which JupyterLab draws. The values of its fields are spawn options, ready to submit.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from gpu_spawner.core.jobs.release import Hold
from gpu_spawner.core.messages import gpu_choice
from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.model.job import JobTemplate
from gpu_spawner.core.model.verdict import Outcome, OverBudget
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.jobs.commands import check_offered
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import DURATION, GIB, GPU, GPU_MEMORY, GPU_MODEL, PROFILE, TEAM
from gpu_spawner.hub.options.server_copy import ServerCopy
from gpu_spawner.hub.spawn_page.preview import preview
from gpu_spawner.queue.backends.base import Capability


class Choice(Struct, frozen=True):
    value: Any
    label: str
    detail: str = ""


class Field(Struct, frozen=True):
    name: str
    label: str
    value: Any  # a list, if several may be chosen
    choices: list[Choice] | None  # None if its value is typed
    help: str = ""
    of_profile: bool = False  # whether it means nothing under another profile


class Offer(Struct, frozen=True):
    """A change to the options with which the job would start sooner."""

    label: str
    options: Json


class JobForm(Struct, kw_only=True):
    fields: list[Field]
    switches: list[Field]  # these are fields of the request, and not spawn options
    outcome: str
    refused: bool
    message: str
    times: dict[str, float]  # the moment of each time in `message`
    team: str
    budgets: list[str]
    offers: list[Offer]


async def form_for(server: SpawnerBase, asked: Json, spare: bool) -> JobForm:
    """Raises `Refusal` for options that are not on offer.

    Of the site's hooks, it runs only the one that the hub runs for its own spawn page.
    """
    copy = ServerCopy(server, asked, {}, spare)
    spawner = copy.spawner
    await spawner.run_auth_state_hook(await spawner.user.get_auth_state())
    await spawner.apply_group_overrides()
    await check_offered(spawner, spare)
    try:
        await copy.resolve_options()
    except Refusal as refusal:
        raise Refusal(words.reworded(str(refusal))) from None
    choices, options = copy.choices, spawner.user_options
    current, trial = await preview(choices, options), await choices.trial(options)
    outcome, message = Outcome(current["outcome"]), current["message"]
    offers = [current[name] for name in ("shorter", "alternative") if current[name]]
    may_run = not (outcome.refused or isinstance(trial.verdict.obstacle, OverBudget))
    if may_run and _waits_for_cap(spawner, spawner.context.gpu_count(trial.workload)):
        outcome, offers = Outcome.WAITS_FOR_QUOTA, []
        template = JobTemplate(id=0, uid="", name="", user_cap=spawner.max_gpus_per_user)
        message = words.held(Hold.USER_CAP, template, ())
    return JobForm(
        fields=[*_profile_fields(choices, options), *_own_fields(choices, options, current)],
        switches=list(_switches(choices, bool(trial.workload.request.time_limit))),
        outcome=outcome,
        refused=outcome.refused,
        message=words.reworded(" ".join([*copy.notices, message])),
        times=current["times"],
        team=current["team"],
        budgets=current["budgets"],
        offers=[_offer(choices, options, one) for one in offers],
    )


def _waits_for_cap(spawner: SpawnerBase, asked: int) -> bool:
    context, user = spawner.context, spawner.user.name
    servers = sum(one.gpus_held for one in context.hub.active_spawners_of(user))
    held = servers + context.gpus_of_jobs(user)
    return bool(asked and 0 < spawner.max_gpus_per_user < asked + held)


def _profile_fields(choices: Choices, options: Json) -> Iterator[Field]:
    if not (profile := choices.profile(options)):
        return
    if len(choices.profiles) > 1:
        listed = [Choice(one["slug"], one["display_name"]) for one in choices.profiles]
        yield Field(PROFILE, "Profile", profile["slug"], listed)
    for name, option in profile_list.options_of(profile).items():
        label, unlisted = option.get("display_name", name), option["unlisted_choice"]
        if known := option.get("choices", {}):
            listed = [Choice(key, one.get("display_name", key)) for key, one in known.items()]
            default = next((key for key, one in known.items() if one.get("default")), "")
            yield Field(name, label, options.get(name) or default, listed, of_profile=True)
        if unlisted.get("enabled"):
            key = name + profile_list.UNLISTED
            hint = "If it is filled in, it takes the place of the choice above." if known else ""
            label = unlisted.get("display_name") or f"{label} (other)"
            yield Field(key, label, options.get(key, ""), None, hint, of_profile=True)


def _own_fields(choices: Choices, options: Json, current: Json) -> Iterator[Field]:
    gpus, (count, need) = choices.gpus, choices.chosen_gpus(options)
    if choices.chooses_gpus and choices.owns(GPU, options) and (gpus.most or count):
        models = []
        for model in (entry.model for entry in gpus.available):
            facts = filter(None, (current["free"][model.id], current["wait"][model.id]))
            models.append(Choice(model.id, gpu_choice.with_memory(model), " · ".join(facts)))
        # A lone model is not pinned, as on the spawn page.
        lone = f"{models[0].label} {models[0].detail}" if len(models) == 1 else ""
        counts = [Choice(n, str(n or "None")) for n in sorted({*range(gpus.most + 1), count})]
        yield Field(GPU, "GPUs", count, counts, lone)
        if count and len(models) > 1:
            hint = "With none ticked, it takes whichever can start first."
            yield Field(GPU_MODEL, "GPU model", list(need.models), models, hint)
        memory = need.memory // GIB
        sizes = sorted({*gpus.memory_sizes, memory} - {0})
        if count and sizes and choices.owns(GPU_MEMORY, options):
            listed = [Choice(size, f"At least {size} GB each") for size in sizes]
            yield Field(GPU_MEMORY, "GPU memory", memory or "", [Choice("", "Any"), *listed])
    if choices.has_teams(options) and len(choices.teams) > 1:
        yield Field(TEAM, "Team", choices.team(options), [Choice(t, t) for t in choices.teams])
    if lengths := [Choice(value and int(value), label) for value, label in current["durations"]]:
        chosen = options.get(DURATION, "")
        is_listed = any(length.value == chosen for length in lengths)
        yield Field(DURATION, "How long", chosen if is_listed else "", lengths)


def _switches(choices: Choices, has_limit: bool) -> Iterator[Field]:
    if choices.backend.can(Capability.SPARE):
        hint = "It uses only what nobody else wants, and starts over when it has had to give way."
        yield Field("spare", "Spare", False, None, hint)
    # A spare job is run again anyway, after anything but its time limit.
    if has_limit or not choices.spare:
        when = "when its time is up, or " if has_limit else ""
        hint = f"It runs again {when}if it is interrupted. It must save its own checkpoints."
        yield Field("requeue", "Requeue", False, None, hint)


def _offer(choices: Choices, options: Json, offer: Json) -> Offer:
    """The spawn page names a profile's options as KubeSpawner's own form does."""
    prefix = f"profile-option-{(choices.profile(options) or {}).get('slug')}--"
    changes = {name.removeprefix(prefix): value for name, value in offer["fields"].items()}
    return Offer(offer["label"], changes)
