"""What the spawn page says would happen if the user started with the options now chosen."""

import time

from gpu_spawner.core.messages import users
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling.offers import Offer
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.clock import estimate
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.gpu_choices import GpuChoices, Trial
from gpu_spawner.hub.options.names import GPU, GPU_MODEL, PROFILE, TEAM
from gpu_spawner.queue.backends.builtin import NO_DISPATCHER

# Each alternative costs a verdict, so the number that are tried is bounded to keep a preview quick.
_MOST_ALTERNATIVES = 24


async def preview(choices: Choices, options: Json, only_remembered: bool = False) -> Json:
    gpu_choices = choices.gpus
    trial = await choices.trial(options)
    answering = await choices.queue.cluster.client.pulse.answering()
    blind = gpu_choices.allocations.snapshot.capacity_unseen
    found: Json = {
        "free": {offer.model.id: "" if blind else _free(offer) for offer in gpu_choices.offers},
        "outcome": trial.verdict.outcome.value if trial.heavy else "",
        "message": await _message(choices, trial) if trial.heavy else "",
        "team": _team_use(gpu_choices, trial) if trial.heavy or choices.chooses_gpus else "",
        "alternative": None,
    }
    if trial.keeps_place:
        grace = choices.queue.cluster.settings.machine_timeout
        found |= {"outcome": Outcome.UNKNOWN.value, "message": users.may_pass(grace)}
    if not answering and trial.heavy and not trial.verdict.outcome.refused:
        return found | {"outcome": Outcome.UNKNOWN.value, "message": users.START_UNANSWERED}
    count, model_id = choices.chosen_gpus(options)
    needs_a_machine = count and gpu_choices.needs_a_machine(model_id)
    may_come = trial.verdict.outcome in (Outcome.UNKNOWN, Outcome.NEEDS_SCALE_UP)
    if only_remembered and needs_a_machine and may_come and choices.backend.queues:
        found["message"] = f"{found['message']} {users.ELSE_WITHOUT_GPU}"
    if (
        choices.queue.cluster.settings.gpus(trial.workload.demand)
        and not trial.verdict.outcome.refused
    ):
        # Idle servers are stopped only for somebody who waits, so the idle limit applies only
        # under a back end that shows us its line.
        idle_limit = choices.spawner.gpu_idle_timeout if choices.backend.shows_line else 0
        limits = users.limits(trial.workload.time_limit, idle_limit)
        found["message"] = f"{found['message']} {limits}".strip()
    may_start = trial.verdict.outcome in (Outcome.STARTS_NOW, Outcome.UNKNOWN)
    if trial.heavy and (needs_a_machine or not may_start):
        found["alternative"] = await _alternative(choices, options)
    return found


def _free(offer: Offer) -> str:
    if offer.grows and not offer.free:
        return "a machine must start first"
    return f"{offer.free} of {offer.total} free"


async def _message(choices: Choices, trial: Trial) -> str:
    backend, workload, verdict = choices.backend, trial.workload, trial.verdict
    if not verdict.outcome.refused and backend.stalled(workload.namespace):
        return NO_DISPATCHER.notice
    sentence = trial.sentence
    if not (verdict.outcome.waits and backend.shows_line):
        return sentence
    position, when = await backend.place_for(workload)
    words = [sentence, users.would_be_in_line(position)]
    if when:
        words.append(estimate(when, gives_up=time.time() + choices.spawner.queue_timeout))
    return " ".join(words)


def _team_use(gpu_choices: GpuChoices, trial: Trial) -> str:
    allocations = gpu_choices.allocations
    if allocations.snapshot.quota_unseen:
        return ""
    is_gpu = allocations.snapshot.settings.is_gpu
    uses = []
    for name, leaf in allocations.teams(trial.workload):
        tree = allocations.snapshot.forest.trees[name]
        resources = sorted(filter(is_gpu, tree.resources)) or sorted(tree.resources)[:1]
        resource = next(
            (r for r in resources if trial.workload.demand[r]), next(iter(resources), "")
        )
        if resource and leaf in tree.leaves:
            node = tree.nodes[leaf]
            used = allocations.ledger.used(node)[resource]
            uses.append(
                users.team_use(leaf, resource, used, node.amounts[resource], tree.limits(node))
            )
    return " ".join(dict.fromkeys(uses))


async def _alternative(choices: Choices, options: Json) -> Json | None:
    """The first change to the options that would start now, preferring one that keeps a GPU."""
    changes = list(choices.alternatives(options))
    without_gpu = None
    # The last change is tried even beyond the bound, because it is the one that drops the GPUs.
    for change in changes[:_MOST_ALTERNATIVES] + changes[_MOST_ALTERNATIVES:][-1:]:
        trial = await choices.trial(options | change)
        if trial.verdict.outcome is Outcome.STARTS_NOW:
            if trial.heavy:
                return _described(choices, options, change)
            without_gpu = without_gpu or change
    return without_gpu and _described(choices, options, without_gpu)


def _described(choices: Choices, options: Json, change: Json) -> Json:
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
        what = f"with {change[GPU]} {offer.model.title}"
    else:
        what = "without a GPU"
    return {"label": f"Start now {what}", "fields": fields}
