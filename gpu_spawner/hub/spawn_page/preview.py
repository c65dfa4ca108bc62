"""What the spawn page says would happen with the options now chosen, and what it offers instead."""

import math
import time

from markupsafe import Markup

from gpu_spawner.core.messages import budgets as budget_words
from gpu_spawner.core.messages import gpu_choice, phrases, reserving, running, users
from gpu_spawner.core.model.verdict import Outcome, OverBudget, Reserved
from gpu_spawner.core.scheduling.queries.availability import Availability
from gpu_spawner.core.scheduling.queries.preview import longest_to_start_now
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.clock import estimate, time_of_day
from gpu_spawner.hub.options import budgets, profile_list, teams
from gpu_spawner.hub.options.choices import LONG_WAITS, Choices
from gpu_spawner.hub.options.gpus import Trial
from gpu_spawner.hub.options.names import (
    DURATION,
    GPU,
    GPU_MEANWHILE,
    GPU_MEMORY,
    GPU_MODEL,
    PROFILE,
    TEAM,
)
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.backends.builtin import NO_DISPATCHER


async def preview(choices: Choices, options: Json, only_remembered: bool = False) -> Json:
    gpu_choices = choices.gpus
    trial = await choices.trial(options)
    answering = await choices.queue.cluster.client.liveness.answering()
    blind = gpu_choices.allocations.snapshot.capacity_unseen
    on_quota = trial.heavy or choices.chooses_gpus
    message, times = await _message(choices, trial) if trial.heavy else ("", {})
    balances = await budgets.balances_of(choices.spawner.user_pod, [choices.team(options)])
    found: Json = {
        "free": {
            entry.model.id: "" if blind else await _free(choices, options, entry)
            for entry in gpu_choices.available
        },
        "wait": {
            entry.model.id: await _wait(choices, options, entry) for entry in gpu_choices.available
        },
        "durations": _durations(choices, options, trial),
        "outcome": trial.verdict.outcome.value if trial.heavy else "",
        "message": message,
        "times": times,
        "now": time.time(),
        "team": teams.describe_quota(gpu_choices.allocations, trial.workload) if on_quota else "",
        "budgets": [budget_words.describe(one) for one in balances] if on_quota else [],
        "alternative": None,
        "shorter": None,
        "meanwhile": None,
    }
    if trial.refusal and not trial.heavy:
        found |= {"outcome": trial.verdict.outcome.value, "message": trial.refusal}
    if trial.keeps_place:
        grace = choices.queue.cluster.settings.machine_timeout
        found |= {"outcome": Outcome.UNKNOWN.value, "message": users.may_pass(grace)}
    if not answering and trial.heavy and not trial.verdict.outcome.refused:
        return found | {"outcome": Outcome.UNKNOWN.value, "message": users.START_UNANSWERED}
    count, need = choices.chosen_gpus(options)
    if count and gpu_choices.available and (away := choices.models_away(options)):
        return found | {"outcome": Outcome.NEVER_FITS.value, "message": gpu_choice.away(away)}
    needs_a_machine = count and gpu_choices.needs_a_machine(need)
    may_come = trial.verdict.outcome in (Outcome.UNKNOWN, Outcome.NEEDS_SCALE_UP)
    if only_remembered and needs_a_machine and may_come and choices.backend.queues:
        found["message"] = f"{found['message']} {users.ELSE_WITHOUT_GPU}"
    is_over_budget = isinstance(trial.verdict.obstacle, OverBudget)
    has_gpus = choices.queue.cluster.settings.gpus(trial.workload.request.demand)
    if has_gpus and not (trial.verdict.outcome.refused or is_over_budget):
        # This limit is for the sake of somebody who waits, so it needs a line that we can see.
        idle_limit = choices.spawner.gpu_idle_timeout if choices.backend.can(Capability.LINE) else 0
        time_limit = trial.workload.request.time_limit
        idle_limits = (idle_limit, choices.spawner.gpu_pool_idle_timeout)
        starts_now = trial.verdict.outcome is Outcome.STARTS_NOW
        may_be_cut = balances and not starts_now
        cut = await budgets.shortfall(choices.backend, trial.workload) if may_be_cut else None
        limits = users.limits(
            None if trial.verdict.time_given or cut else time_limit,
            *((0, 0) if _is_for_a_job(choices) else idle_limits),
        )
        if cut and cut.fits:
            limits = f"{budget_words.can_run_for(cut)} {limits}".strip()
        if gpu_choices.allocations.snapshot.reservations and not (time_limit or starts_now):
            limits = f"{users.MAY_GET_AN_END} {limits}".strip()
        found["message"] = f"{found['message']} {limits}".strip()
    may_start = trial.verdict.outcome in (Outcome.STARTS_NOW, Outcome.UNKNOWN)
    if trial.heavy and (needs_a_machine or not may_start):
        found["alternative"] = await _nearest(choices, options)
        found["shorter"] = await (_time_left if is_over_budget else _shorter)(choices, options)
    if is_over_budget and not found["shorter"] and choices.chosen_gpus(options)[0]:
        found["shorter"] = await _without_gpus(choices, options, found["alternative"])
    if trial.heavy and trial.verdict.outcome in LONG_WAITS and not is_over_budget:
        found["meanwhile"] = await _work_in_line(choices, options)
    return found


def _is_for_a_job(choices: Choices) -> bool:
    """A job is never stopped for being idle, and never gives up waiting."""
    return choices.spawner.user_pod.background


async def _free(choices: Choices, options: Json, entry: Availability) -> str:
    if entry.grows and not entry.free:
        return "a machine must start first"
    if choices.chooses_gpus and choices.gpus.allocations.snapshot.reservations:
        # What a reservation leaves depends on the team and the duration, so each count is judged.
        for usable in range(min(entry.free, entry.most, choices.gpus.most)):
            trial = await choices.trial(options | choices.with_model(options, usable + 1, entry))
            if isinstance(trial.verdict.obstacle, Reserved):
                return f"{usable} of {entry.total} free, {entry.free - usable} reserved"
    return f"{entry.free} of {entry.total} free"


async def _wait(choices: Choices, options: Json, entry: Availability) -> str:
    """How long the chosen count of this model, or else one, would take to start."""
    backend, (count, _) = choices.backend, choices.chosen_gpus(options)
    # With one model, the verdict below says the same.
    if not choices.chooses_gpus or len(choices.gpus.available) == 1:
        return ""
    change = choices.with_model(options, count or 1, entry)
    if GPU_MEMORY in change:
        return gpu_choice.TOO_SMALL
    trial = await choices.trial(options | change)
    outcome = trial.verdict.outcome
    if isinstance(trial.verdict.obstacle, OverBudget):
        return budget_words.BEYOND
    if trial.keeps_place or backend.stalled(trial.workload.namespace):
        return ""
    if not (outcome.waits and backend.can(Capability.LINE)):
        return gpu_choice.expected_wait(outcome)
    position, when = await backend.place_for(trial.workload)
    wait = when.at - time.time() if when else None
    return gpu_choice.expected_wait(outcome, position, wait, bool(when and when.expected))


def _durations(choices: Choices, options: Json, trial: Trial) -> list[tuple[str, str]]:
    """They depend on the team, and there are none for a server that has no GPUs."""
    limit = choices.time_limit(options) if trial.workload.request.time_limit else None
    return _usual_durations(limit, choices.terms(options).duration)


async def _message(choices: Choices, trial: Trial) -> tuple[str, dict[str, float]]:
    """The verdict, and the moment of each time in it, for a browser to show in its own zone."""
    backend, workload, verdict = choices.backend, trial.workload, trial.verdict
    if not verdict.outcome.refused and backend.stalled(workload.namespace):
        return NO_DISPATCHER.notice, {}
    if isinstance(verdict.obstacle, OverBudget) and _is_for_a_job(choices):
        return budget_words.for_a_job(verdict.obstacle), {}
    sentence = trial.sentence
    times = reserving.times(verdict.obstacle) if isinstance(verdict.obstacle, Reserved) else {}
    if verdict.ends_before:
        times = reserving.end_times(verdict.ends_before)
    if not verdict.outcome.waits:
        return sentence, times
    history = choices.spawner.context.history
    past_waits = "" if isinstance(verdict.obstacle, OverBudget) else history.waits_like(workload)
    if not backend.can(Capability.LINE):
        return f"{sentence} {past_waits}".strip(), times
    position, when = await backend.place_for(workload)
    sentence = f"{sentence} {users.would_be_in_line(position)}"
    if not when:
        return f"{sentence} {past_waits}".strip(), times
    gives_up = time.time() + choices.spawner.queue_timeout
    times |= {time_of_day(when.at, round_up=True): when.at, time_of_day(gives_up): gives_up}
    gives_up = math.inf if _is_for_a_job(choices) else gives_up
    words = Markup(estimate(when.at, gives_up, when.expected)).striptags()
    return f"{sentence} {words}", times


_USUAL = tuple(int(3600 * hours) for hours in (0.25, 0.5, 1, 2, 4, 8, 12, 24, 48, 72, 168))


def _usual_durations(limit: int | None, chosen: int) -> list[tuple[str, str]]:
    """The values and labels of the form's field. The last, which is empty, is the whole limit."""
    if not limit:
        return []
    shorter = sorted(seconds for seconds in {*_USUAL, chosen} if 0 < seconds < limit)
    whole = ("", f"{phrases.duration(limit)} (the limit)")
    return [*((str(seconds), phrases.duration(seconds)) for seconds in shorter), whole]


# Each alternative costs a verdict, so the number that are tried is bounded to keep a preview quick.
_MOST_ALTERNATIVES = 24


async def _shorter(choices: Choices, options: Json) -> Json | None:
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
            found = await backend.worker.run(longest_to_start_now, line, trial.workload)
            longest = max(longest, found or 0)
    if not longest:
        return None
    return {
        "message": gpu_choice.could_start_now(longest),
        "label": f"Start now for {phrases.duration(longest)}",
        "fields": {DURATION: longest},
    }


async def _time_left(choices: Choices, options: Json) -> Json | None:
    """The same server, for the time that its budget has left.

    It names no duration, so the offer stands even if some of that time is spent meanwhile.
    """
    change = {DURATION: ""}
    trial = await choices.trial(options | change)
    if trial.verdict.outcome.refused or isinstance(trial.verdict.obstacle, OverBudget):
        return None
    cut = trial.verdict.cut_to_budget or await budgets.shortfall(choices.backend, trial.workload)
    if not cut:
        return None
    action = "Start now" if trial.verdict.outcome is Outcome.STARTS_NOW else "Join the line"
    length = budget_words.time_left(trial.verdict.time_given or cut.fits)
    return {"label": f"{action} for {length}", "fields": change}


async def _without_gpus(choices: Choices, options: Json, offered: Json | None) -> Json | None:
    """The same server with no GPU, which no budget holds back, unless that is `offered` already."""
    change = {GPU: 0}
    outcome = (await choices.trial(options | change)).verdict.outcome
    if outcome.refused or (offered and offered["fields"] == change):
        return None
    return _described("Join the line" if outcome.waits else "Start now", choices, options, change)


async def _nearest(choices: Choices, options: Json) -> Json | None:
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
    elif entry := choices.gpus.named(change.get(GPU_MODEL)):
        title = gpu_choice.with_memory(entry.model) if GPU_MEMORY in change else entry.model.title
        what = f"with {change[GPU]} {title}"
    else:
        what = "without a GPU"
    return {"label": f"{action} {what}", "fields": fields}


async def _work_in_line(choices: Choices, options: Json) -> Json | None:
    """The button with which a user who would have to wait can work without GPUs until then."""
    pod = choices.without_gpus(choices.base_pod(options)[1])
    found = choices.owns(GPU_MEANWHILE, options) and await choices.trial_without_gpus(pod, options)
    if not found or found.verdict.outcome.waits:
        return None
    return {"label": running.JOIN_WITHOUT_GPUS, "fields": {GPU_MEANWHILE: "true"}}
