"""Resolving a start's options: from the request, else the stored profile, else the last start."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.gpu_setting import parse_count
from gpu_spawner.formats import profile as stored_keys
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import StoredProfile
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.gpu_choices import GpuChoices
from gpu_spawner.hub.options.names import GPU, GPU_MODEL, PROFILE
from gpu_spawner.hub.options.no_machine import Hope

NOT_OFFERED = (
    'The option "gpu" must be 0, as it is not offered to you. '
    "Choose a profile that has GPUs, or ask your hub's admin."
)


@dataclass
class ResolvedOptions:
    options: Json
    notices: list[str] = field(default_factory=list)  # what had to change, for the user to read
    to_store: dict[str, str | int] = field(default_factory=dict)  # for the stored profile
    hope: Hope | None = None  # set if its GPUs are only remembered, and no node has them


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
        # A request that gives a count but no model means any model, not the remembered one.
        if GPU_MODEL in asked or asked.get(GPU) is not None:
            model = self._asked_model(resolved, asked)
            # With no model to choose from, leaving it out is not a choice.
            if self.gpu_choices.offers:
                resolved.to_store[stored_keys.GPU_MODEL] = model
        else:
            model = self._remembered_model(
                resolved, self.stored.gpu_model or replayed.get(GPU_MODEL)
            )
        options[GPU_MODEL] = model
        if not model:
            del options[GPU_MODEL]
        return None

    def _without_choice(self, resolved: ResolvedOptions, asked: Json) -> None:
        if not profile_list.owns_options(self.gpu_choices.spawner):
            return
        if asked.get(GPU) is not None and parse_count(asked[GPU]) != 0:
            raise Refusal(NOT_OFFERED)
        resolved.options.pop(GPU, None)
        resolved.options.pop(GPU_MODEL, None)
        if self.stored.gpu and not self.profiles:
            resolved.notices.append("This hub does not offer GPUs now, so your server has none.")

    def _remembered_count(self, resolved: ResolvedOptions, count: int) -> int:
        if not count:
            return 0
        gpu_choices = self.gpu_choices
        most = gpu_choices.most
        if not gpu_choices.unsure:
            most = min(most, max((offer.most for offer in gpu_choices.offers), default=0))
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

    def _asked_model(self, resolved: ResolvedOptions, asked: Json) -> str:
        wanted, gpu_choices = asked.get(GPU_MODEL), self.gpu_choices
        if offer := gpu_choices.offer(wanted):
            return offer.model.id
        if wanted and resolved.options[GPU] and gpu_choices.offers:
            models = ", ".join(offer.model.id for offer in gpu_choices.offers)
            raise Refusal(f'The option "gpu_model" must be left out, or be one of: {models}.')
        return self._remembered_model(resolved, wanted)

    def _remembered_model(self, resolved: ResolvedOptions, wanted: object) -> str:
        if offer := self.gpu_choices.offer(wanted):
            return offer.model.id
        if wanted and resolved.options[GPU]:
            resolved.notices.append(f"No {_quoted(wanted)} can be found now, so any model will do.")
        return ""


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
