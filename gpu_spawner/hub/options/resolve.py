"""A start's options: from the request, else the stored profile, else the last start's."""

from dataclasses import dataclass, field
from typing import Any

from jupyterhub.apihandlers.base import APIHandler

from gpu_spawner.core.gpu_setting import parse_count
from gpu_spawner.core.sentences.phrases import plural
from gpu_spawner.formats import profile as stored_keys
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.profile import StoredProfile
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import profile_list as site
from gpu_spawner.hub.options.gpu_choices import Catalogue

GPU = "gpu"
GPU_MODEL = "gpu_model"
TEAM = "team"
PROFILE = "profile"

NOT_OFFERED = (
    'The option "gpu" must be 0, as it is not offered to you. '
    "Choose a profile that has GPUs, or ask your hub's admin."
)


@dataclass
class Choice:
    options: Json
    notices: list[str] = field(default_factory=list)
    to_store: dict[str, str | int] = field(default_factory=dict)


def is_replay(handler: Any) -> bool:
    """Whether the request had no options, so that the hub supplied the last start's."""
    if handler is None:
        return False
    if isinstance(handler, APIHandler):
        body = handler.get_json_body() or {}
        return not body.get("user_options", body.keys() - {"display_name"})
    arguments = handler.request.query_arguments.keys() - {"next", "display_name", "_xsrf"}
    return bool(handler.request.method == "GET" and not arguments)


@dataclass
class Chooser:
    catalogue: Catalogue
    profiles: list[Json]
    stored: StoredProfile
    chooses_gpus: bool

    def choose(self, asked: Json, replayed: Json) -> Choice:
        """What was asked for now is checked and never changed. What is remembered may fall back."""
        choice = Choice(replayed | asked)
        profile = self._profile(choice, asked, replayed)
        self._image(choice, asked, profile)
        # A profile's own option of this name is KubeSpawner's.
        if GPU not in site.options_of(profile):
            self._gpus(choice, asked, replayed)
        return choice

    def _profile(self, choice: Choice, asked: Json, replayed: Json) -> Json | None:
        if not self.profiles:
            return None
        if asked.get(PROFILE):
            profile = site.selected(self.profiles, asked[PROFILE])
            if profile is None:
                slugs = ", ".join(profile["slug"] for profile in self.profiles)
                raise Refusal(f'The option "profile" must be one of: {slugs}.')
            if site.named(self.profiles, self.stored.size) is not profile:
                choice.to_store[stored_keys.SIZE] = profile["slug"]
            return profile
        name = self.stored.size or str(replayed.get(PROFILE) or "")
        profile = site.named(self.profiles, name)
        if profile is None:
            profile = site.selected(self.profiles, None) or self.profiles[0]
            if name.lower() not in ("", "default"):
                choice.notices.append(
                    f'"{name}" is no longer offered, so "{profile["display_name"]}" is chosen.'
                )
        if replayed.get(PROFILE) != profile["slug"]:
            for key in site.options_of(site.selected(self.profiles, replayed.get(PROFILE))):
                for stale in {key, key + site.UNLISTED} - asked.keys():
                    choice.options.pop(stale, None)
        choice.options[PROFILE] = profile["slug"]
        return profile

    def _image(self, choice: Choice, asked: Json, profile: Json | None) -> None:
        option, options = site.image_option(profile), choice.options
        while bad := site.bad_option(profile, options):
            name, allowed = bad
            if name in asked:
                raise Refusal(f'The option "{name}" must be {allowed}.')
            choice.notices.append(
                f'"{options.pop(name)}" is no longer offered, so the default is chosen.'
            )
        stored = site.image_choice(profile, self.stored.image) if self.stored.image else None
        if option and (asked.get(option) or asked.get(option + site.UNLISTED)):
            image = "" if asked.get(option + site.UNLISTED) else str(asked[option])
            if image != stored:
                choice.to_store[stored_keys.IMAGE] = image
        elif option and stored:
            options.pop(option + site.UNLISTED, None)
            options[option] = stored
        elif option and self.stored.image:
            options.pop(option, None)
            choice.notices.append(
                f'The image "{self.stored.image}" is no longer offered, so the default is chosen.'
            )

    def _gpus(self, choice: Choice, asked: Json, replayed: Json) -> None:
        options = choice.options
        if not self.chooses_gpus:
            return self._without_choice(choice, asked)
        if asked.get(GPU) is not None:
            options[GPU] = choice.to_store[stored_keys.GPU] = self.catalogue.count(asked[GPU])
        else:
            last = parse_count(replayed.get(GPU)) if self.stored.gpu is None else self.stored.gpu
            options[GPU] = self._remembered_count(choice, last or 0)
            if last and self.stored.gpu is None:
                choice.to_store[stored_keys.GPU] = last
        # A count that is asked for now means any model, unless one is asked for with it.
        if GPU_MODEL in asked or asked.get(GPU) is not None:
            model = choice.to_store[stored_keys.GPU_MODEL] = self._asked_model(choice, asked)
        else:
            model = self._remembered_model(choice, self.stored.gpu_model or replayed.get(GPU_MODEL))
        options[GPU_MODEL] = model
        if not model:
            del options[GPU_MODEL]
        return None

    def _without_choice(self, choice: Choice, asked: Json) -> None:
        if not site.owns_options(self.catalogue.spawner):
            return
        if asked.get(GPU) is not None and parse_count(asked[GPU]) != 0:
            raise Refusal(NOT_OFFERED)
        choice.options.pop(GPU, None)
        choice.options.pop(GPU_MODEL, None)
        if self.stored.gpu and not self.profiles:
            choice.notices.append("This hub does not offer GPUs now, so your server has none.")

    def _remembered_count(self, choice: Choice, count: int) -> int:
        if not count:
            return 0
        catalogue = self.catalogue
        most = catalogue.most
        if not catalogue.unsure:
            most = min(most, max((offer.most for offer in catalogue.offers), default=0))
        if count <= most:
            return count
        last_time = f"Last time you chose {plural(count, 'GPU')}"
        choice.notices.append(
            f"{last_time}, but the most that you can have now is {most}."
            if most
            else f"{last_time}, but the cluster has none now, so your server starts without. "
            f"Your choice is kept for when they return."
        )
        return most

    def _asked_model(self, choice: Choice, asked: Json) -> str:
        wanted, catalogue = asked.get(GPU_MODEL), self.catalogue
        if offer := catalogue.offer(wanted):
            return offer.model.id
        if wanted and choice.options[GPU] and catalogue.offers:
            models = ", ".join(offer.model.id for offer in catalogue.offers)
            raise Refusal(f'The option "gpu_model" must be left out, or be one of: {models}.')
        return self._remembered_model(choice, wanted)

    def _remembered_model(self, choice: Choice, wanted: object) -> str:
        if offer := self.catalogue.offer(wanted):
            return offer.model.id
        if wanted and choice.options[GPU]:
            choice.notices.append(f'No "{wanted}" can be found now, so any model will do.')
        return ""
