"""The spawn form: the site's own, then our part, and the options that come back from it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jupyterhub.utils import maybe_future

from gpu_spawner.core.sentences import users
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import wrappers as wrapped
from gpu_spawner.hub.options import profile_list as site
from gpu_spawner.hub.options.choices import Menu
from gpu_spawner.hub.options.preview import preview
from gpu_spawner.hub.options.resolve import GPU, GPU_MODEL, PROFILE, TEAM
from gpu_spawner.hub.templating import TEMPLATES, api_url

if TYPE_CHECKING:
    from gpu_spawner.hub.spawner import GPUSpawner


def render(menu: Menu, site_form: str) -> str:
    """Empty when there is nothing to choose or to tell, so that the hub starts at once."""
    spawner, catalogue, options = menu.spawner, menu.catalogue(), menu.remembered.options
    kept = wrapped.find(spawner, menu.queue) and users.PLACE_KEPT
    notices = list(filter(None, [spawner.last_ending, kept, *menu.remembered.notices]))
    most = catalogue.most if menu.chooses_gpus else 0
    current = preview(menu, options)
    if not (site_form or notices or most or (current["outcome"] and len(menu.teams) > 1)):
        return ""
    return TEMPLATES.get_template("form.html").render(
        site_form=site_form,
        notices=notices,
        most=most,
        offers=catalogue.offers,
        teams=menu.teams if menu.has_teams(options) else [],
        options=options,
        preview=current,
        judged=bool(most or current["outcome"] or (menu.profiles and _may_be_heavy(menu))),
        preview_url=api_url(spawner, "preview"),
    )


def _may_be_heavy(menu: Menu) -> bool:
    spawner = menu.spawner
    return (
        not menu.chooses_gpus or spawner.heavy_cpu is not None or spawner.heavy_memory is not None
    )


async def read(spawner: "GPUSpawner", data: Json, site_reader: Callable[[Json], Any]) -> Json:
    """Our fields go round the site's `options_from_form`, which has never heard of them."""
    names = (GPU, GPU_MODEL, TEAM) if site.owns_options(spawner) else ()
    ours = {name: data[name][0] for name in names if data.get(name)}
    theirs = {name: values for name, values in data.items() if name not in ours}
    return ours | (await maybe_future(site_reader(theirs)) or {})


def options_in(menu: Menu, fields: dict[str, str]) -> Json:
    """The options that the form's present fields stand for, without running the site's reader."""
    options: Json = {
        name: fields[name] for name in (PROFILE, GPU, GPU_MODEL, TEAM) if name in fields
    }
    for name in site.options_of(menu.profile(options)):
        for key in (name, name + site.UNLISTED):
            if value := fields.get(f"profile-option-{options.get(PROFILE)}--{key}"):
                options[key] = value
    return options
