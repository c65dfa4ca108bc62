"""KubeSpawner, with a public name for each private part of a spawner that we use."""

import asyncio
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, Self

from jupyterhub.user import User
from jupyterhub.utils import maybe_future, utcnow
from kubespawner import KubeSpawner
from kubespawner.clients import load_config
from tornado.web import HTTPError
from traitlets import Any as AnyTrait
from traitlets import Dict, Union, default

from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.upstream.app import ATTACHED, HubApp
from gpu_spawner.hub.upstream.database import Database
from gpu_spawner.hub.upstream.hook import NoticesBeingChosen


class KubeSpawnerAdapter(KubeSpawner, metaclass=NoticesBeingChosen):  # type: ignore[misc]
    """A subclass implements the first five methods, and may call the other public ones."""

    # JupyterHub 5 stores any JSON here, at a point where an error leaves the user unable to start.
    user_options = Union([Dict(), AnyTrait()])
    # All spawners share it, as they share KubeSpawner's `reflectors`.
    _reviving = asyncio.Lock()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The hub does not keep the spawner that it makes in place of a failed one. Its API would
        # start a third, see that this one is not pending, and answer 201, which means running.
        if isinstance(self.user, User) and self.orm_spawner:
            self.user.spawners.setdefault(self.name, self)

    @classmethod
    def set_up_hub(cls, hub: HubApp) -> None:
        """Called once, before a hub that has this class as its `spawner_class` begins to serve."""
        raise NotImplementedError

    async def create_pod(self, pod: Json, directly: Callable[[], Any]) -> bool:
        """Create the final pod, or await `directly()` to have KubeSpawner create it.

        KubeSpawner calls this again if it returns False.
        """
        raise NotImplementedError

    def before_override(self, names: Iterable[str]) -> None:
        """Called before a profile or a group changes these traits."""
        raise NotImplementedError

    def check_options(self, profiles: list[Json]) -> None:
        """Called with the final `profile_list`, just before KubeSpawner validates the options."""
        raise NotImplementedError

    def options_were_rejected(self) -> None:
        """Called when the site's `apply_user_options` has refused a start."""
        raise NotImplementedError

    async def profiles(self) -> list[Json]:
        """This user's `profile_list`, with slugs and defaults filled in."""
        listed = self._sorted_dict_values(self.profile_list)
        if callable(listed):
            listed = await maybe_future(listed(self))
        return list(self._get_initialized_profile_list(listed) or ())

    def expanded(self, value: Any) -> Any:
        """A list-or-dict trait as KubeSpawner would put it in the pod."""
        return self._expand_all(self._sorted_dict_values(value))

    def to_json(self, model: object) -> Json:
        manifest: Json = self.api.api_client.sanitize_for_serialization(model)
        return manifest

    @property
    def attached(self) -> Any:
        """What was given to `HubApp.attach`."""
        if ATTACHED not in self.user.settings:
            raise RuntimeError(
                f"{type(self).__name__} cannot run inside another spawner. "
                "Make it the hub's own c.JupyterHub.spawner_class."
            )
        return self.user.settings[ATTACHED]

    @property
    def database(self) -> Database:
        return Database(self.user.db)

    @property
    def hub_secret(self) -> bytes:
        """The key with which the hub signs its cookies."""
        secret: bytes = self.user.settings["cookie_secret"]
        return secret

    @property
    def saved_options(self) -> Json | None:
        """The options in the hub's database, which it replays for a start that gives none."""
        options: Json | None = self.orm_spawner.user_options
        return options

    @saved_options.setter
    def saved_options(self, options: Json) -> None:
        self.orm_spawner.user_options = options

    def save_state(self) -> None:
        """The hub itself saves a spawner's state only once it has started or stopped."""
        # A server that has stopped may have a new Spawner object by now, whose state this is not.
        if self.user.spawners.get(self.name, self) is self:
            self.orm_spawner.state = self.get_state()
            self.user.db.commit()

    def mark_started_now(self) -> None:
        """Set the start time and the last activity that the hub reports for this server."""
        record = self.orm_spawner
        record.started = record.last_activity = self.user.last_activity = utcnow(with_tz=False)

    def user_group_names(self) -> set[str]:
        return {group.name for group in self.user.groups}

    def second_spawner(self) -> Self:
        """Return another Spawner object for this server, of which the hub knows nothing."""
        # If the hub had none, `__init__` would give it the new one.
        self.user.spawners.setdefault(self.name, self)
        second: Self = self.user._new_spawner(self.name)
        return second

    async def run_steps_before_hooks(self, handler: Any) -> None:
        """Take the first steps of the hub's own spawn, up to where a user's options are applied."""
        self.handler = handler
        await self.user.refresh_auth(handler)
        await maybe_future(self.authenticator.pre_spawn_start(self.user, self))
        await self.run_auth_state_hook(await self.user.get_auth_state())
        await self.apply_group_overrides()

    async def run_remaining_steps(self) -> None:
        """Take the rest, which end in `start`. No step here makes a token or a route."""
        if hasattr(KubeSpawner, "_run_apply_user_options"):  # JupyterHub 5.2 lacks it
            await self._run_apply_user_options(self.user_options)
        await maybe_future(self.run_pre_spawn_hook())
        await maybe_future(self.start())

    def other_active_spawners(self) -> list[Self]:
        """The spawners of this user's other servers that are starting or running."""
        return [one for one in self.user.spawners.values() if one.name != self.name and one.server]

    @property
    def has_own_form(self) -> bool:
        """Whether the site has replaced KubeSpawner's profile form, or what reads it."""
        own_reader = self.options_from_form != self._options_from_form
        return bool(own_reader or self.options_form != self._profile_form)

    @property
    def has_read_pods(self) -> bool:
        """Whether KubeSpawner's cache of pods has been filled at least once."""
        loaded = self.pod_reflector and self.pod_reflector.first_load_future
        return bool(loaded and loaded.done() and not loaded.cancelled() and not loaded.exception())

    async def revive_reflectors(self) -> bool:
        """Restart any of KubeSpawner's watches that has ended. Returns False if one cannot start.

        They give up during an API outage, and then either exit the hub or stay stale for ever.
        """
        watches = [("pods", self._start_watching_pods)]
        watches += [("events", self._start_watching_events)] if self.events_enabled else []
        async with self._reviving:
            for kind, start in watches:
                key = self._get_reflector_key(kind)
                old = self.reflectors.get(key)
                if old is None or not old.watch_task or old.watch_task.done():
                    try:
                        await start(replace=True)
                    except (Exception, SystemExit):
                        # Put the old one back: with an empty cache, every server polls as stopped.
                        self.reflectors.pop(key, None)
                        self.reflectors.update({key: old} if old else {})
                        return False
                self.reflectors[key].on_failure = None
        return True

    async def until_running(self) -> None:
        """Wait for the pod to run, by reading KubeSpawner's cache often.

        KubeSpawner's own wait backs off exponentially, so it would notice seconds late.
        """
        # With either setting, the pod may need objects that KubeSpawner creates after this returns.
        if not (self.internal_ssl or self.after_pod_created_hook):
            key = f"{self.namespace}/{self.pod_name}"
            while not self.is_pod_running(self.pod_reflector.pods.get(key)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    @property
    def spawn_task(self) -> asyncio.Future[None] | None:
        """The hub's task for the current spawn. The hub forgets it as soon as it is cancelled."""
        task: asyncio.Future[None] | None = self._spawn_future
        return task

    @property
    def spawn_is_under_way(self) -> bool:
        return bool(self._spawn_future and not self._spawn_future.done())

    async def spawn_is_over(self) -> None:
        """Wait until the hub has finished with the current spawn, however that ends."""
        if self._spawn_future:
            await asyncio.wait([self._spawn_future])

    @property
    def spawn_request_is_open(self) -> bool:
        """Whether the request that began the current spawn still waits for its answer."""
        return bool(self.handler and not self.handler._finished)

    @default("options_form")
    def _render_each_time(self) -> Any:
        # KubeSpawner renders a fixed `profile_list` once. A callable makes the hub ask each time.
        return self._profile_form

    async def _profile_form(self, _: object) -> str:
        profiles = await self.profiles()
        return str(self._render_options_form(profiles)) if profiles else ""

    async def _run_apply_user_options(self, user_options: Json) -> None:
        try:
            await super()._run_apply_user_options(user_options)
        except HTTPError as error:
            if error.status_code < 500:
                self.options_were_rejected()
            raise

    def _validate_user_options(self, profile_list: list[Json]) -> None:
        self.check_options(list(profile_list or ()))
        super()._validate_user_options(profile_list)

    def _apply_overrides(self, spawner_override: Json) -> None:
        self.before_override(spawner_override)
        super()._apply_overrides(spawner_override)

    async def _make_create_pod_request(self, pod: Any, request_timeout: float) -> bool:
        manifest = _Manifest(self.to_json(pod))
        create = super()._make_create_pod_request
        return await self.create_pod(manifest, lambda: create(manifest, request_timeout))


class _Manifest(dict[str, Any]):
    """Plain JSON with the two members of V1Pod that KubeSpawner's request uses.

    Converting back to V1Pod would drop every field that the client library has not heard of.
    """

    @property
    def metadata(self) -> SimpleNamespace:
        return SimpleNamespace(name=self["metadata"]["name"])

    def to_str(self) -> str:
        return f"pod {self.metadata.name}"


def load_credentials(trait_value: Callable[[str], Any]) -> None:
    """Set kubernetes_asyncio's default configuration from the spawner's `k8s_api_*` traits.

    KubeSpawner caches this call by its arguments, so its own later call changes nothing.
    """
    load_config(
        host=trait_value("k8s_api_host"),
        ssl_ca_cert=trait_value("k8s_api_ssl_ca_cert"),
        verify_ssl=trait_value("k8s_api_verify_ssl"),
    )
