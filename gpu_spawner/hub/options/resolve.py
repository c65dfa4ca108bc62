"""Resolving a start's options: from the request, else the stored profile, else the last start."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpu_spawner.core.messages import phrases
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.settings import parse_count
from gpu_spawner.formats import profile as stored_keys
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import StoredProfile, Values, parse_length, parse_whole
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import profile_list, site_rules
from gpu_spawner.hub.options.gpus import GpuChoices
from gpu_spawner.hub.options.names import (
    DURATION,
    GIB,
    GPU,
    GPU_MEMORY,
    GPU_MODEL,
    PROFILE,
    as_options,
    asked_memory,
    names_in,
)
from gpu_spawner.hub.options.scale_up import ScaleUpAttempt

NOT_OFFERED = (
    'The option "gpu" must be 0, as it is not offered to you. '
    "Choose a profile that has GPUs, or ask your hub's admin."
)
NO_LONGER_OFFERED = "The GPU choice is not offered to you now, so it is left out."
NO_COUNT = 'You said which GPUs but not how many, so your server has none. Add the option "gpu".'


@dataclass
class ResolvedOptions:
    options: Json
    notices: list[str] = field(default_factory=list)  # what had to change, for the user to read
    to_store: Values = field(default_factory=dict)  # for the stored profile
    scale_up: ScaleUpAttempt | None = None  # if its GPUs are only remembered, and no node has them


@dataclass
class OptionResolver:
    gpu_choices: GpuChoices
    profiles: list[Json]
    stored: StoredProfile
    chooses_gpus: bool

    def resolve(self, asked: Json, replayed: Json) -> ResolvedOptions:
        """Combine the options of this request with those that the hub replays from the last one.

        An option that is `asked` for is either used as it is or refused. One that is only
        remembered falls back, with a notice, if it is no longer offered.
        """
        resolved = ResolvedOptions(replayed | asked)
        profile = self._profile(resolved, asked, replayed)
        self._image(resolved, asked, profile)
        # If the profile has its own option named "gpu", KubeSpawner applies it and we do not.
        if GPU not in profile_list.options_of(profile):
            self._gpus(resolved, asked, replayed)
            if self.chooses_gpus:
                self._need(resolved, asked, replayed, profile_list.options_of(profile))
        return resolved

    def _profile(self, resolved: ResolvedOptions, asked: Json, replayed: Json) -> Json | None:
        if not self.profiles:
            return None
        if asked.get(PROFILE):
            profile = profile_list.selected(self.profiles, asked[PROFILE])
            if profile is None:
                raise _no_such_profile(self.profiles)
            if profile_list.named(self.profiles, self.stored.size) is not profile:
                resolved.to_store[stored_keys.SIZE] = profile["slug"]
            return profile
        name = self.stored.size or str(replayed.get(PROFILE) or "")
        profile = profile_list.named(self.profiles, name)
        if profile is None:
            profile = profile_list.selected(self.profiles, None) or self.profiles[0]
            if name.lower() not in ("", "default"):
                resolved.notices.append(
                    f"{_quoted(name)} is no longer offered, "
                    f'so "{profile["display_name"]}" is chosen.'
                )
        if replayed.get(PROFILE) != profile["slug"]:
            for key in profile_list.options_of(
                profile_list.selected(self.profiles, replayed.get(PROFILE))
            ):
                for stale in {key, key + profile_list.UNLISTED} - asked.keys():
                    resolved.options.pop(stale, None)
        resolved.options[PROFILE] = profile["slug"]
        return profile

    def _image(self, resolved: ResolvedOptions, asked: Json, profile: Json | None) -> None:
        option, options = profile_list.image_option(profile), resolved.options
        resolved.notices += _drop_bad_choices(profile, options, asked)
        stored = (
            profile_list.image_choice(profile, self.stored.image) if self.stored.image else None
        )
        if option and (asked.get(option) or asked.get(option + profile_list.UNLISTED)):
            image = "" if asked.get(option + profile_list.UNLISTED) else str(asked[option])
            if image != stored:
                resolved.to_store[stored_keys.IMAGE] = image
        elif option and stored:
            options.pop(option + profile_list.UNLISTED, None)
            options[option] = stored
        elif option and self.stored.image:
            options.pop(option, None)
            resolved.notices.append(
                f'The image "{self.stored.image}" is no longer offered, so the default is chosen.'
            )

    def _gpus(self, resolved: ResolvedOptions, asked: Json, replayed: Json) -> None:
        options = resolved.options
        if not self.chooses_gpus:
            return self._without_choice(resolved, asked)
        if asked.get(GPU) is not None:
            options[GPU] = resolved.to_store[stored_keys.GPU] = self.gpu_choices.count(asked[GPU])
        else:
            last = parse_count(replayed.get(GPU)) if self.stored.gpu is None else self.stored.gpu
            options[GPU] = self._remembered_count(resolved, last or 0)
            if last and self.stored.gpu is None:
                resolved.to_store[stored_keys.GPU] = last
        return None

    def _need(self, resolved: ResolvedOptions, asked: Json, replayed: Json, sites: Json) -> None:
        """`sites` are the profile's own options, one of which may be named `gpu_memory`."""
        ours = {GPU_MODEL} if GPU_MEMORY in sites else {GPU_MODEL, GPU_MEMORY}
        # A request that gives a count, or part of a need, does not mean the remembered need.
        if ours & asked.keys() or asked.get(GPU) is not None:
            memory = asked_memory(asked.get(GPU_MEMORY)) if GPU_MEMORY in ours else 0
            need = GpuNeed(self._asked_models(resolved, asked.get(GPU_MODEL)), memory * GIB)
            if need and asked.get(GPU) is None and not resolved.options[GPU]:
                resolved.notices.append(NO_COUNT)
            # With no model to choose from, leaving it out is not a choice.
            if self.gpu_choices.available:
                resolved.to_store[stored_keys.GPU_MODEL] = need.models
                resolved.to_store[stored_keys.GPU_MEMORY] = memory
        else:
            names, memory = list(self.stored.gpu_models), self.stored.gpu_memory
            if not (names or memory):
                names = names_in(replayed.get(GPU_MODEL))
                memory = parse_whole(replayed.get(GPU_MEMORY)) or 0
            need = self._remembered_need(resolved, names, memory if GPU_MEMORY in ours else 0)
        for name in ours:
            resolved.options.pop(name, None)
        resolved.options |= as_options(need)

    def _without_choice(self, resolved: ResolvedOptions, asked: Json) -> None:
        if not site_rules.owns_options(self.gpu_choices.spawner):
            return
        if asked.get(GPU) is not None and parse_count(asked[GPU]) != 0:
            raise Refusal(NOT_OFFERED)
        last_time = parse_count(resolved.options.pop(GPU, None))
        resolved.options.pop(GPU_MODEL, None)
        if last_time or (self.stored.gpu and not self.profiles):
            resolved.notices.append(NO_LONGER_OFFERED)

    def _remembered_count(self, resolved: ResolvedOptions, count: int) -> int:
        if not count:
            return 0
        gpu_choices = self.gpu_choices
        most = gpu_choices.most
        if not gpu_choices.unsure:
            most = min(most, max((entry.most for entry in gpu_choices.available), default=0))
        if count <= most:
            return count
        last_time = f"Last time you chose {plural(count, 'GPU')}"
        resolved.notices.append(
            f"{last_time}, but the most that you can have now is {most}."
            if most
            else f"{last_time}, but the cluster has none now, so your server starts without. "
            f"Your choice is kept for when they return."
        )
        return most

    def _asked_models(self, resolved: ResolvedOptions, value: object) -> tuple[str, ...]:
        names, gpu_choices = names_in(value), self.gpu_choices
        if (
            resolved.options[GPU]
            and gpu_choices.available
            and not all(map(gpu_choices.named, names))
        ):
            models = ", ".join(entry.model.id for entry in gpu_choices.available)
            raise Refusal(
                f'The option "gpu_model" must be left out, or be one or more of: {models}.'
            )
        return self._remembered_need(resolved, names, 0).models

    def _remembered_need(self, resolved: ResolvedOptions, names: list[str], memory: int) -> GpuNeed:
        gpu_choices, notices = self.gpu_choices, []
        need = gpu_choices.need(names, memory)
        if gone := [name for name in names if not gpu_choices.named(name)]:
            instead = "it is left out" if need.models else "any model will do"
            notices.append(f"No {_quoted(', '.join(gone))} can be found now, so {instead}.")
        if not gpu_choices.candidates(need, 1):
            need = GpuNeed(need.models)
            notices.append(f"No GPU with {memory} GB can be found now, so any memory will do.")
        resolved.notices += notices if resolved.options[GPU] else ()
        return need


def hold_to_profiles(profiles: list[Json], options: Json, asked: Json) -> list[str]:
    """Leave nothing in `options` that KubeSpawner would fail on. Returns notices for the user."""
    notices = []
    if options.get(PROFILE) and not profile_list.selected(profiles, options[PROFILE]):
        if asked.get(PROFILE):
            raise _no_such_profile(profiles)
        notices.append(_default_instead(options.pop(PROFILE)))
    profile = profile_list.selected(profiles, options.get(PROFILE))
    notices += _drop_bad_choices(profile, options, asked)
    for name, option in profile_list.options_of(profile).items():
        must_be_typed = option["unlisted_choice"]["enabled"] and not option.get("choices")
        if must_be_typed and not options.get(name + profile_list.UNLISTED):
            raise Refusal(f'The option "{name}{profile_list.UNLISTED}" needs a value.')
    return notices


def _drop_bad_choices(profile: Json | None, options: Json, asked: Json) -> Iterator[str]:
    while bad := profile_list.bad_option(profile, options):
        name, allowed = bad
        if name in asked:
            raise Refusal(f'The option "{name}" must be {allowed}.')
        yield _default_instead(options.pop(name))


def _no_such_profile(profiles: list[Json]) -> Refusal:
    slugs = ", ".join(profile["slug"] for profile in profiles)
    allowed = f"one of: {slugs}" if profiles else "left out: this hub has no profiles"
    return Refusal(f'The option "profile" must be {allowed}.')


def _default_instead(value: object) -> str:
    return f"{_quoted(value)} is no longer offered, so the default is chosen."


def _quoted(value: object) -> str:
    """An option may be any JSON, of any length."""
    return f'"{str(value)[:200].encode(errors="replace").decode()}"'


def resolve_duration(
    resolved: ResolvedOptions, asked: Json, stored: int, limit: int | None, enforced: bool
) -> None:
    """Only a part of a limit is remembered. With no limit, the page has no field to show it in."""
    resolved.options.pop(DURATION, None)
    # A request that says what to start, but not for how long, means the whole limit.
    if DURATION in asked or asked.get(GPU) is not None or asked.get(PROFILE):
        seconds = _asked_duration(asked.get(DURATION), limit, enforced)
        resolved.to_store[stored_keys.DURATION] = seconds if seconds < (limit or 0) else 0
    else:
        seconds = stored if stored < (limit or 0) else 0
    if seconds:
        resolved.options[DURATION] = seconds


def _asked_duration(value: object, limit: int | None, enforced: bool) -> int:
    if value in (None, ""):
        return 0
    if not (seconds := parse_length(value)):
        raise Refusal(
            f'The option "{DURATION}" must be a length with its unit, such as 90m or 2h, or a '
            f"whole number of seconds above 0, not {str(value)[:40]!r}."
        )
    if not enforced:
        raise Refusal(f'The option "{DURATION}" must be left out: this hub has no time limits.')
    if limit and seconds > limit:
        raise Refusal(
            f'The option "{DURATION}" is {seconds} seconds, but your server may run for at most '
            f"{phrases.duration(limit)}. Ask for that or less."
        )
    return seconds
