"""The spawn form: rendering it, reading what it submits, and what of that is remembered."""

from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, urlencode

from jupyterhub.utils import maybe_future

from gpu_spawner.core.messages import gpu_choice, users
from gpu_spawner.core.model.verdict import OVER_BUDGET
from gpu_spawner.formats import profile as stored_keys
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import Values
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import profile_list, site_rules
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import (
    DURATION,
    FORM_CHOSEN,
    FORM_SHOWN,
    GIB,
    GPU,
    GPU_MEANWHILE,
    GPU_MEMORY,
    GPU_MODEL,
    GPU_REMEMBERED,
    PROFILE,
    TEAM,
    names_in,
)
from gpu_spawner.hub.options.resolve import ResolvedOptions
from gpu_spawner.hub.spawn_page.preview import preview
from gpu_spawner.hub.templates import TEMPLATES
from gpu_spawner.queue.backends.base import Capability

_OURS = (GPU, GPU_MODEL, GPU_MEMORY, GPU_MEANWHILE, GPU_REMEMBERED, DURATION, TEAM)


async def render(choices: Choices, remembered: ResolvedOptions, site_form: str) -> str:
    """The form's HTML. It is empty if there is nothing to choose or tell, so the hub skips it."""
    spawner, options = choices.spawner, remembered.options
    kept = spawner.place_in_line and users.PLACE_KEPT
    # Only the stored profile outlasts a start whose request leaves the GPUs out.
    needs_a_machine = remembered.scale_up and choices.stored.gpu and options.get(GPU)
    current = await preview(choices, options, only_remembered=bool(needs_a_machine))
    to_tell = spawner.record.last_ending or kept or remembered.notices or current["budgets"]
    to_choose = _most(choices) or (current["outcome"] and len(choices.teams) > 1)
    if not (site_form or to_tell or to_choose):
        return ""
    return TEMPLATES.get_template("form.html").render(
        _fields(choices, options, current),
        site_form=site_form,
        ending=spawner.record.last_ending,
        runs_url=spawner.context.history.address and f"{spawner.context.hub.base_url}hub/gpus/runs",
        kept=kept,
        notices=remembered.notices,
        shown=_as_shown(choices, options),
        filled_in=gpu_fields(choices, options) if needs_a_machine else "",
        chooses_gpus=choices.chooses_gpus,
        layout=_layout(choices),
        server=[spawner.user.name, spawner.name],
        preview_url=spawner.api_url("preview"),
        progress_url=spawner.page_url("spawn-pending"),
    )


async def update(choices: Choices, fields: Json) -> Json:
    """The preview for an open page, with new fields if the GPUs on offer have changed.

    New fields hold the same choice. While they could not, the page keeps those that it has.
    """
    options = options_in(choices, fields)
    current, layout = await preview(choices, options, is_as_remembered(fields)), _layout(choices)
    if fields.get("layout", layout) == layout:
        return current
    options.setdefault(GPU, 0)
    options[GPU], _ = choices.chosen_gpus(options)
    if options[GPU] > _most(choices) or choices.models_away(options):
        return current
    html = TEMPLATES.get_template("form_fields.html").render(_fields(choices, options, current))
    return current | {"layout": layout, "fields": html}


def _fields(choices: Choices, options: Json, current: Json) -> Json:
    """The variables of form_fields.html."""
    most, (_, need) = _most(choices), choices.chosen_gpus(options)
    memory = need.memory // GIB
    return {
        "most": most,
        "available": choices.gpus.available,
        "models": need.models,
        "memory": memory,
        "memory_sizes": sorted({*choices.gpus.memory_sizes, memory} - {0}),
        "memory_of": gpu_choice.memory_of,
        "short_passes": choices.backend.can(Capability.ESTIMATES),
        "owns_options": site_rules.owns_options(choices.spawner),
        "teams": choices.teams if choices.has_teams(options) else [],
        "options": options,
        "preview": current,
        "judged": most or current["outcome"] or (choices.profiles and _may_be_heavy(choices)),
    }


def _most(choices: Choices) -> int:
    return choices.gpus.most if choices.chooses_gpus else 0


def _layout(choices: Choices) -> str:
    """It changes when the fields would offer something else."""
    available = choices.gpus.available if choices.chooses_gpus else []
    return " ".join([str(_most(choices)), *(f"{one.model.id}:{one.most}" for one in available)])


def _as_shown(choices: Choices, options: Json) -> str:
    """Our options, as the form would submit them if it were left alone."""
    shown = {PROFILE: options[PROFILE]} if PROFILE in options else {}
    if choices.owns(DURATION, options):
        shown[DURATION] = options.get(DURATION, "")
    if choices.chooses_gpus and choices.owns(GPU, options):
        shown |= {name: options.get(name, "") for name in (GPU, GPU_MEMORY)}
        shown[GPU_MODEL] = _models(choices, options)
    return urlencode(shown, doseq=True)


def shown_in(data: Json) -> Json:
    """What the page that sent these fields was filled in with."""
    return fields_in(parse_qs(data.get(FORM_SHOWN, [""])[0], keep_blank_values=True))


def gpu_fields(choices: Choices, options: Json) -> str:
    """The count and the need as the form would submit them."""
    return _summary(options | {GPU_MODEL: _models(choices, options)})


def _models(choices: Choices, options: Json) -> list[str]:
    """The form pins no lone model."""
    return names_in(options.get(GPU_MODEL)) if len(choices.gpus.available) > 1 else []


def _summary(fields: Json) -> str:
    memory = f":{fields[GPU_MEMORY]}" if fields.get(GPU_MEMORY) else ""
    return f"{fields.get(GPU)}:{'|'.join(names_in(fields.get(GPU_MODEL)))}{memory}"


def is_as_remembered(fields: Json) -> bool:
    """Whether the user has left alone a choice that may turn out to have no machine."""
    return fields.get(GPU_REMEMBERED) == _summary(fields)


def _may_be_heavy(choices: Choices) -> bool:
    spawner = choices.spawner
    return (
        not choices.chooses_gpus
        or spawner.heavy_cpu is not None
        or spawner.heavy_memory is not None
    )


async def read(spawner: SpawnerBase, data: Json, site_reader: Callable[[Json], Any]) -> Json:
    """Read our fields here, and pass only the rest to the site's `options_from_form`."""
    names = _OURS if site_rules.owns_options(spawner) else ()
    ours = fields_in({name: data[name] for name in names if data.get(name)})
    not_theirs = (*ours, FORM_SHOWN, FORM_CHOSEN)
    theirs = {name: values for name, values in data.items() if name not in not_theirs}
    # A page that had no GPUs to offer starts none, even if they have come back since.
    if GPU not in data and GPU in shown_in(data):
        ours[GPU] = 0
    remembered = (GPU, GPU_MODEL, GPU_MEMORY) if is_as_remembered(ours) else ()
    left_out = (GPU_REMEMBERED, *remembered)
    ours = {name: value for name, value in ours.items() if name not in left_out}
    return ours | (await maybe_future(site_reader(theirs)) or {})


def fields_in(data: dict[str, list[str]]) -> Json:
    """Each field has one value, except that several models may be ticked."""
    return {
        name: values if name == GPU_MODEL and len(values) > 1 else values[0]
        for name, values in data.items()
    }


def options_in(choices: Choices, fields: Json) -> Json:
    """The options that the form's present fields stand for, without running the site's reader."""
    options: Json = {name: fields[name] for name in (PROFILE, *_OURS) if name in fields}
    for name in profile_list.options_of(choices.profile(options)):
        for key in (name, name + profile_list.UNLISTED):
            if value := fields.get(f"profile-option-{options.get(PROFILE)}--{key}"):
                options[key] = value
    return options


# Options that make one choice together, and the keys under which that is stored.
_CHOICES = {
    (GPU, GPU_MODEL, GPU_MEMORY): (stored_keys.GPU, stored_keys.GPU_MODEL, stored_keys.GPU_MEMORY),
    (DURATION,): (stored_keys.DURATION,),
    (PROFILE,): (stored_keys.SIZE,),
}


async def own_choice(
    choices: Choices, posted: dict[str, list[str]], started: ResolvedOptions
) -> tuple[Json, Values]:
    """Return the options for the hub to replay, and the values for the stored profile.

    Only what the user changed is remembered. The page may be filled in with less than is stored,
    while a model's nodes are away, and its one-click offers start something else than was chosen.
    Neither is a new choice.
    """
    last = choices.spawner.record.accepted_options
    shown, fields = shown_in(posted), fields_in(posted)
    options, to_store = dict(started.options), dict(started.to_store)
    if FORM_CHOSEN in fields:
        fields = fields_in(parse_qs(fields[FORM_CHOSEN], keep_blank_values=True))
        fields.pop(GPU_REMEMBERED, None)
        if not (chosen := await _if_possible(choices, options_in(choices, fields))):
            return last, {}
        offered = (
            *profile_list.options_of(choices.profile(options)),
            GPU_MODEL,
            GPU_MEMORY,
            DURATION,
        )
        options = {k: v for k, v in options.items() if k not in offered} | chosen.options
        to_store = chosen.to_store
    for names, keys in _CHOICES.items():
        if not _is_unchanged(choices, names[0], shown, fields):
            continue
        # A value that cannot be read is worth nothing, and a first size is worth storing.
        kept = {*keys} - {
            *choices.stored.unread,
            *([] if choices.stored.size else [stored_keys.SIZE]),
        }
        to_store = {key: value for key, value in to_store.items() if key not in kept}
        # Without a stored count, the options that the hub replays are all that is remembered.
        if GPU in names and GPU in last and choices.stored.gpu is None:
            options = {name: value for name, value in options.items() if name not in names}
            options |= {name: last[name] for name in names if name in last}
    return options, to_store


def _is_unchanged(choices: Choices, name: str, shown: Json, fields: Json) -> bool:
    """A field that the page left out or disabled was not changed."""
    if name not in shown:
        return False
    if name == GPU and GPU in fields:
        return gpu_fields(choices, fields) == gpu_fields(choices, shown)
    return bool(fields.get(name, shown[name]) == shown[name])


async def _if_possible(choices: Choices, asked: Json) -> ResolvedOptions | None:
    """A choice that would have been refused is never remembered, unless more hours would do."""
    try:
        resolved = await choices.resolve(asked, {})
    except Refusal:
        return None
    verdict = (await choices.trial(resolved.options)).verdict
    return None if verdict.outcome.refused and verdict.reason != OVER_BUDGET else resolved
