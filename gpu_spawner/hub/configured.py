"""Reading a spawner's settings from the hub's config, before any Spawner object exists."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from traitlets.config import Config
from traitlets.config.loader import DeferredConfig, LazyConfigValue

from gpu_spawner.hub.traits import Seconds
from gpu_spawner.kube.credentials import pod_namespace

# Returns the value of a spawner's trait, by its name.
Configured = Callable[[str], Any]


def trait_value(config: Config, spawner_class: Any, name: str) -> Any:
    """The value that a spawner of this class would have for a trait."""
    trait = spawner_class.class_traits()[name]
    value = trait.default()
    for base in reversed(spawner_class.__mro__):
        given = config.get(base.__name__, {}).get(name, value)
        if isinstance(given, LazyConfigValue):  # from `.update(...)` or `.append(...)`
            # It remembers its first result, which must be the one that a spawner gets.
            value = copy(given).get_value(value)
        else:
            value = given.get_value(trait) if isinstance(given, DeferredConfig) else given
    # A trait that is in seconds may have been given a length, such as "10m".
    is_length = isinstance(trait, Seconds) and isinstance(value, str)
    return trait.from_string(value) if is_length else value


def served_namespaces(config: Config, spawner_class: Any) -> str:
    """The namespace that servers run in, or a pattern ending in `*` if each user has their own."""
    return served_by(partial(trait_value, config, spawner_class))


def served_by(configured: Configured) -> str:
    own = pod_namespace() or "default"
    if not configured("enable_user_namespaces"):
        return str(configured("namespace") or own)
    template = str(configured("user_namespace_template"))
    prefix = template.replace("{hubnamespace}", "user" if own == "default" else own)
    return f"{prefix.partition('{')[0]}*"


RESOURCE_TRAITS = ("extra_resource_limits", "extra_resource_guarantees")
