"""Rendering the spawn form, with our fields after the site's, and reading what it submits."""

from collections.abc import Callable
from typing import Any

from jupyterhub.utils import maybe_future

from gpu_spawner.core.messages import gpu_choice, users
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import (
    DURATION,
    GPU,
    GPU_MEANWHILE,
    GPU_MEMORY,
    GPU_MODEL,
    GPU_REMEMBERED,
    PROFILE,
    TEAM,
)
from gpu_spawner.hub.options.need import GIB, names_in
from gpu_spawner.hub.options.preview import preview
from gpu_spawner.hub.options.resolve import ResolvedOptions
from gpu_spawner.hub.templating import TEMPLATES, api_url

_OURS = (GPU, GPU_MODEL, GPU_MEMORY, GPU_MEANWHILE, GPU_REMEMBERED, DURATION, TEAM)


async def render(choices: Choices, remembered: ResolvedOptions, site_form: str) -> str:
    """The form's HTML. It is empty if there is nothing to choose or tell, so the hub skips it."""
    spawner, options = choices.spawner, remembered.options
    gpu_choices = choices.gpus
    kept = wrappers.waiting(spawner, choices.queue) and users.PLACE_KEPT
    notices = list(filter(None, [spawner.last_ending, kept, *remembered.notices]))
    most = gpu_choices.most if choices.chooses_gpus else 0
    # Only the stored profile outlasts a start whose request leaves the GPUs out.
    filled_in = _gpu_fields(choices, options) if remembered.hope and choices.stored.gpu else ""
    current = await preview(choices, options, only_remembered=bool(filled_in))
    if not (site_form or notices or most or (current["outcome"] and len(choices.teams) > 1)):
        return ""
    _, need = choices.chosen_gpus(options)
    memory = need.memory // GIB
    return TEMPLATES.get_template("form.html").render(
        site_form=site_form,
        notices=notices,
        most=most,
        offers=gpu_choices.offers,
        models=need.models,
        memory=memory,
        memory_sizes=sorted({*gpu_choices.memory_sizes, memory} - {0}),
        memory_of=gpu_choice.memory_of,
        short_passes=choices.backend.estimates,
        owns_options=profile_list.owns_options(spawner),
        teams=choices.teams if choices.has_teams(options) else [],
        options=options,
        filled_in=filled_in,
        preview=current,
        judged=bool(most or current["outcome"] or (choices.profiles and _may_be_heavy(choices))),
        preview_url=api_url(spawner, "preview"),
    )


def _gpu_fields(choices: Choices, options: Json) -> str:
    """The count and the need as the form would submit them. It pins no lone model."""
    return _summary(options if len(choices.gpus.offers) > 1 else options | {GPU_MODEL: ""})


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
    names = _OURS if profile_list.owns_options(spawner) else ()
    ours = fields_in({name: data[name] for name in names if data.get(name)})
    theirs = {name: values for name, values in data.items() if name not in ours}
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
