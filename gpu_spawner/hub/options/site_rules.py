"""Whether the site has its own rules for who gets a GPU, or leaves that choice to its users."""

import inspect
from collections.abc import Iterator
from functools import cache
from logging import Logger
from typing import Any

from traitlets import EventHandler

from gpu_spawner.core.model.settings import GpuSetting, Mode, Settings
from gpu_spawner.formats.k8s.pod_edits import SHARE_ANNOTATIONS, SHARE_RESOURCE
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.configured import RESOURCE_TRAITS
from gpu_spawner.hub.options.profile_list import options_of

_MAY_SET_GPUS = (
    *RESOURCE_TRAITS,
    "extra_container_config",
    "extra_pod_config",
    "extra_annotations",
    "extra_containers",
    "init_containers",
)


# These run before the pod is created. The other hooks come too late to give it a GPU.
_HOOKS = ("auth_state_hook", "apply_user_options", "pre_spawn_hook", "modify_pod_hook")


# A subclass may override these without a say in what its pod requests.
_HARMLESS_METHODS = frozenset(
    {"get_env", "get_args", "get_state", "load_state", "clear_state", "progress", "poll", "stop"}
)


# Code from these packages is not a site's own, and gives nobody a GPU.
_KNOWN_PACKAGES = frozenset({"gpu_spawner", "jupyterhub", "oauthenticator"})


def user_chooses_gpus(
    spawner: SpawnerBase, profiles: list[Json], settings: Settings, afresh: bool = False
) -> bool:
    """Whether to offer this user the options `gpu` and `gpu_model`.

    They must never be a way round the site's own rules for who gets a GPU. So unless `gpu_choice`
    decides, any sign of such rules turns them off. `afresh` leaves out the GPUs that a start under
    way has put in the traits.
    """
    setting = GpuSetting.parse(spawner.gpu_setting)
    if setting.mode is Mode.HIDDEN or (setting.mode is Mode.LIMIT and not setting.gpu_limit):
        return False
    if spawner.gpu_choice is not None:
        return bool(spawner.gpu_choice)
    if callable(spawner.profile_list) or callable(spawner.group_overrides) or spawner.has_own_form:
        return False
    if spawner.profile_list != spawner.configured_profiles:
        return False
    if any("gpu" in options_of(profile) for profile in profiles):
        return False
    # A GPU count of 0 in a profile or a group denies GPUs to those users, so it is a rule. In a
    # trait that applies to everyone it is only a default.
    if _sets_gpus([profiles, spawner.group_overrides], settings):
        return False
    for_all = {
        name: spawner.overrides.original(name) if afresh else getattr(spawner, name)
        for name in _MAY_SET_GPUS
    }
    if _sets_gpus(for_all, settings, ignoring="0"):
        return False
    if hook := next(site_hooks(spawner), None):
        _ask_for_gpu_choice(spawner.log, hook)
        return False
    return True


def owns_options(spawner: SpawnerBase) -> bool:
    """Whether `gpu` and `team` are our options. A site with its own form may use those names."""
    return spawner.gpu_choice is True or not spawner.has_own_form


def site_hooks(spawner: SpawnerBase) -> Iterator[str]:
    """The names of the site's own functions that could give GPUs to some users and not others."""
    # JupyterHub 5.2 has no apply_user_options.
    hooks = {name: getattr(spawner, name, None) for name in _HOOKS}
    hooks["Authenticator.pre_spawn_start"] = getattr(spawner.authenticator, "pre_spawn_start", None)
    yield from (name for name, hook in hooks.items() if callable(hook) and _is_the_sites(hook))
    added = (base for base in type(spawner).__mro__ if base not in SpawnerBase.__mro__)
    for base in filter(_is_the_sites, added):
        for name, member in vars(base).items():
            is_code = inspect.isroutine(member) or isinstance(member, property | EventHandler)
            if is_code and name not in _HARMLESS_METHODS:
                yield f"{base.__name__}.{name}"


def _is_the_sites(code: object) -> bool:
    # A function from a config file has no module.
    module = getattr(code, "__module__", None) or ""
    return module.partition(".")[0] not in _KNOWN_PACKAGES


@cache
def _ask_for_gpu_choice(log: Logger, hook: str) -> None:
    log.warning(
        "Users are offered no GPU choice, because %s may be your rule for who gets a GPU. "
        "Set c.GPUSpawner.gpu_choice = False if it is, or True to offer every user the choice.",
        hook,
    )


def _sets_gpus(value: Any, settings: Settings, ignoring: str = "", parent: object = None) -> bool:
    if isinstance(value, list):
        return any(_sets_gpus(item, settings, ignoring) for item in value)
    return isinstance(value, dict) and any(
        (_means_gpus(str(key), parent, settings) and str(item) != ignoring)
        # A claim's template can change, so any claim may be one to GPUs.
        or (key in ("resourceClaims", "resource_claims") and bool(item))
        or (key in (*_MAY_SET_GPUS, *_HOOKS, "profile_list") and callable(item))
        or _sets_gpus(item, settings, ignoring, parent=key)
        for key, item in value.items()
    )


def _means_gpus(key: str, parent: object, settings: Settings) -> bool:
    if parent == "extra_annotations":
        return key in SHARE_ANNOTATIONS
    is_resource = parent in (*RESOURCE_TRAITS, "limits", "requests")
    return settings.is_gpu(key) or (is_resource and bool(SHARE_RESOURCE.search(key)))
