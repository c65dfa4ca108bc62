"""Reading the site's `profile_list`, and whether the site leaves the choice of GPUs to us."""

import re
from collections.abc import Iterator

from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.options.names import PROFILE

UNLISTED = "--unlisted-choice"


def selected(profiles: list[Json], slug: object) -> Json | None:
    return next((p for p in profiles if (p["slug"] == slug if slug else p.get("default"))), None)


def named(profiles: list[Json], name: str) -> Json | None:
    """Find a profile by slug or display name, since a stored size may be either."""
    by_slug = (p for p in profiles if p["slug"] == name)
    loosely = (
        p for p in profiles if name.lower() in (p["slug"].lower(), p["display_name"].lower())
    )
    return next(by_slug, next(loosely, None))


def options_of(profile: Json | None) -> dict[str, Json]:
    return dict((profile or {}).get("profile_options") or {})


def image_option(profile: Json | None) -> str | None:
    options = options_of(profile)
    setting = (
        name
        for name, option in options.items()
        if any("image" in _override(choice) for choice in option.get("choices", {}).values())
    )
    return "image" if "image" in options else next(setting, None)


def image_choice(profile: Json | None, image: str) -> str | None:
    """The choice that a stored image names: by key, display name or the end of its reference."""
    choices = options_of(profile).get(image_option(profile) or "", {}).get("choices", {})
    for key, choice in choices.items():
        reference = f"/{_override(choice).get('image')}"
        if image in (str(key), choice.get("display_name")) or reference.endswith(f"/{image}"):
            return str(key)
    return None


def bad_option(profile: Json | None, options: Json) -> tuple[str, str] | None:
    """The first of the profile's own options that KubeSpawner would fail on, and what it allows."""
    for name, option in options_of(profile).items():
        choices, unlisted = option.get("choices", {}), option.get("unlisted_choice", {})
        listed = f"one of: {', '.join(map(str, choices))}"
        if value := options.get(name + UNLISTED):
            if not unlisted.get("enabled"):
                return name + UNLISTED, f'left out. Set "{name}" to {listed}'
            pattern = unlisted.get("validation_regex") or ""
            if not (isinstance(value, str) and re.match(pattern, value)):
                return name + UNLISTED, f"text that matches {pattern}"
        elif options.get(name) and options[name] not in list(choices):
            return name, listed
    return None


def typed(profiles: list[Json], options: Json) -> Json:
    """The options whose values the user typed, rather than chose from a list."""
    keys = (name + UNLISTED for name in options_of(selected(profiles, options.get(PROFILE))))
    return {key: options[key] for key in keys if options.get(key)}


def overrides_for(profile: Json | None, options: Json) -> Iterator[Json]:
    """What KubeSpawner would apply for these options, in order."""
    yield _override(profile or {})
    for name, option in options_of(profile).items():
        choices = option.get("choices", {})
        default: Json = next((choice for choice in choices.values() if choice.get("default")), {})
        if not options.get(name + UNLISTED):
            yield _override(choices.get(str(options.get(name)), default))


def _override(entry: Json) -> Json:
    return dict(entry.get("kubespawner_override") or {})
