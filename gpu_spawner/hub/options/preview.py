"""The truth about the choice that is on the spawn page, as the page shows it."""

import time

from gpu_spawner.core.gpus import Offer
from gpu_spawner.core.sentences import users
from gpu_spawner.core.verdict import Outcome
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.clock import estimate
from gpu_spawner.hub.options import profile_list as site
from gpu_spawner.hub.options.choices import Menu
from gpu_spawner.hub.options.gpu_choices import Catalogue, Trial
from gpu_spawner.hub.options.resolve import GPU, GPU_MODEL, PROFILE, TEAM
from gpu_spawner.queue.backends.builtin import NO_DISPATCHER

# Enough for any real menu, and few enough that a page's refresh stays quick.
_MOST_ALTERNATIVES = 24


def preview(menu: Menu, options: Json) -> Json:
    catalogue = menu.catalogue()
    trial = menu.trial(catalogue, options)
    blind = catalogue.standing.snapshot.capacity_unseen
    found: Json = {
        "free": {offer.model.id: "" if blind else _free(offer) for offer in catalogue.offers},
        "outcome": trial.verdict.outcome.value if trial.heavy else "",
        "message": _message(menu, trial) if trial.heavy else "",
        "team": _team_use(catalogue, trial) if trial.heavy or menu.chooses_gpus else "",
        "alternative": None,
    }
    if (
        menu.queue.cluster.settings.gpus(trial.workload.demand)
        and not trial.verdict.outcome.refused
    ):
        # The idle limit needs to know who waits for what, which only our own line shows.
        idle_limit = menu.spawner.gpu_idle_timeout if menu.backend.shows_line else 0
        limits = users.limits(trial.workload.time_limit, idle_limit)
        found["message"] = f"{found['message']} {limits}".strip()
    if trial.heavy and trial.verdict.outcome not in (Outcome.STARTS_NOW, Outcome.UNKNOWN):
        found["alternative"] = _alternative(menu, catalogue, options)
    return found


def _free(offer: Offer) -> str:
    if offer.grows and not offer.free:
        return "a machine must start first"
    return f"{offer.free} of {offer.total} free"


def _message(menu: Menu, trial: Trial) -> str:
    backend, workload, verdict = menu.backend, trial.workload, trial.verdict
    if not verdict.outcome.refused and backend.stalled(workload.namespace):
        return NO_DISPATCHER.notice
    sentence = trial.sentence
    if not (verdict.outcome.waits and backend.shows_line):
        return sentence
    line = backend.line(workload.namespace, workload)
    kept = backend.line(workload.namespace).positions.by_key.get(workload.key)
    words = [sentence, users.would_be_in_line(kept or line.positions.at_the_end(workload))]
    if backend.estimates and (when := line.starts_by(workload)):
        words.append(estimate(when, gives_up=time.time() + menu.spawner.queue_timeout))
    return " ".join(words)


def _team_use(catalogue: Catalogue, trial: Trial) -> str:
    standing = catalogue.standing
    if standing.snapshot.quota_unseen:
        return ""
    is_gpu = standing.snapshot.settings.is_gpu
    uses = []
    for name, leaf in standing.teams(trial.workload):
        tree = standing.snapshot.forest.trees[name]
        resources = sorted(filter(is_gpu, tree.resources)) or sorted(tree.resources)[:1]
        resource = next(
            (r for r in resources if trial.workload.demand[r]), next(iter(resources), "")
        )
        if resource and leaf in tree.leaves:
            node = tree.nodes[leaf]
            used = standing.ledger.used(node)[resource]
            uses.append(
                users.team_use(leaf, resource, used, node.amounts[resource], tree.limits(node))
            )
    return " ".join(dict.fromkeys(uses))


def _alternative(menu: Menu, catalogue: Catalogue, options: Json) -> Json | None:
    """The first that starts now, preferring one that still has a GPU."""
    changes = list(menu.alternatives(catalogue, options))
    without_gpu = None
    for change in changes[:_MOST_ALTERNATIVES] + changes[_MOST_ALTERNATIVES:][-1:]:
        trial = menu.trial(catalogue, options | change)
        if trial.verdict.outcome is Outcome.STARTS_NOW:
            if trial.heavy:
                return _described(menu, catalogue, options, change)
            without_gpu = without_gpu or change
    return without_gpu and _described(menu, catalogue, options, without_gpu)


def _described(menu: Menu, catalogue: Catalogue, options: Json, change: Json) -> Json:
    profile = menu.profile(options | change) or {}
    name, value = next(iter(change.items()))
    fields = change
    if name in site.options_of(profile):
        what = f"with {site.options_of(profile)[name]['choices'][value]['display_name']}"
        fields = {f"profile-option-{profile['slug']}--{name}": value}
    elif name == PROFILE:
        what = f'with "{profile["display_name"]}"'
    elif name == TEAM:
        what = f"as team {value}"
    elif offer := catalogue.offer(change.get(GPU_MODEL)):
        what = f"with {change[GPU]} {offer.model.title}"
    else:
        what = "without a GPU"
    return {"label": f"Start now {what}", "fields": fields}
