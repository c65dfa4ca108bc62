"""Rendering the spawn form, with our fields after the site's, and reading what it submits."""

from collections.abc import Callable
from typing import Any

from jupyterhub.utils import maybe_future

from gpu_spawner.core.messages import users
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.names import GPU, GPU_MODEL, PROFILE, TEAM
from gpu_spawner.hub.options.preview import preview
from gpu_spawner.hub.templating import TEMPLATES, api_url


async def render(choices: Choices, site_form: str) -> str:
    """The form's HTML. It is empty if there is nothing to choose or tell, so the hub skips it."""
    spawner, options = choices.spawner, choices.remembered.options
    gpu_choices = choices.gpus
    kept = wrappers.waiting(spawner, choices.queue) and users.PLACE_KEPT
    notices = list(filter(None, [spawner.last_ending, kept, *choices.remembered.notices]))
    most = gpu_choices.most if choices.chooses_gpus else 0
    current = await preview(choices, options)
    if not (site_form or notices or most or (current["outcome"] and len(choices.teams) > 1)):
        return ""
    return TEMPLATES.get_template("form.html").render(
        site_form=site_form,
        notices=notices,
        most=most,
        offers=gpu_choices.offers,
        teams=choices.teams if choices.has_teams(options) else [],
        options=options,
        preview=current,
        judged=bool(most or current["outcome"] or (choices.profiles and _may_be_heavy(choices))),
        preview_url=api_url(spawner, "preview"),
    )


def _may_be_heavy(choices: Choices) -> bool:
    spawner = choices.spawner
    return (
        not choices.chooses_gpus
        or spawner.heavy_cpu is not None
        or spawner.heavy_memory is not None
    )


async def read(spawner: SpawnerBase, data: Json, site_reader: Callable[[Json], Any]) -> Json:
    """Read our fields here, and pass only the rest to the site's `options_from_form`."""
    names = (GPU, GPU_MODEL, TEAM) if profile_list.owns_options(spawner) else ()
    ours = {name: data[name][0] for name in names if data.get(name)}
    theirs = {name: values for name, values in data.items() if name not in ours}
    return ours | (await maybe_future(site_reader(theirs)) or {})


def options_in(choices: Choices, fields: dict[str, str]) -> Json:
    """The options that the form's present fields stand for, without running the site's reader."""
    options: Json = {
        name: fields[name] for name in (PROFILE, GPU, GPU_MODEL, TEAM) if name in fields
    }
    for name in profile_list.options_of(choices.profile(options)):
        for key in (name, name + profile_list.UNLISTED):
            if value := fields.get(f"profile-option-{options.get(PROFILE)}--{key}"):
                options[key] = value
    return options
