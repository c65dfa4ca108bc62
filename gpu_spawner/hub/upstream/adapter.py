"""The only module that touches the private parts of KubeSpawner and JupyterHub.

tests/hub/test_upstream.py fails by name when a release moves one of them.
"""

import asyncio
from collections.abc import Callable, Iterable
from functools import wraps
from types import SimpleNamespace
from typing import Any

from jupyterhub.app import JupyterHub
from jupyterhub.utils import maybe_future
from kubespawner import KubeSpawner
from traitlets import default

from gpu_spawner.formats.kind import Json

_reviving = asyncio.Lock()


def when_the_hub_is_built(callback: Callable[[Any], None]) -> None:
    """The hub has no hook between building its web application and serving it."""
    build = JupyterHub.init_tornado_application

    @wraps(build)
    def build_and_call(app: Any) -> None:
        build(app)
        callback(app)

    JupyterHub.init_tornado_application = build_and_call


class Seams(KubeSpawner):  # type: ignore[misc]
    """KubeSpawner, with a public method at each place where we must step in."""

    async def create_pod(self, pod: Json, directly: Callable[[], Any]) -> bool:
        """Create the final pod, or await `directly()` to have KubeSpawner do it. False retries."""
        raise NotImplementedError

    def before_override(self, names: Iterable[str]) -> None:
        """Called before a profile or a group changes these traits."""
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
    def has_own_form(self) -> bool:
        """Whether the site has replaced KubeSpawner's profile form, or what reads it."""
        own_reader = self.options_from_form != self._options_from_form
        return bool(own_reader or self.options_form != self._profile_form)

    @property
    def has_read_pods(self) -> bool:
        loaded = self.pod_reflector and self.pod_reflector.first_load_future
        return bool(loaded and loaded.done() and not loaded.cancelled() and not loaded.exception())

    async def revive_reflectors(self) -> bool:
        """KubeSpawner's watches give up in an outage, and then exit the hub or leave it blind."""
        watches = [("pods", self._start_watching_pods)]
        watches += [("events", self._start_watching_events)] if self.events_enabled else []
        async with _reviving:
            for kind, start in watches:
                key = self._get_reflector_key(kind)
                old = self.reflectors.get(key)
                if old is None or not old.watch_task or old.watch_task.done():
                    try:
                        await start(replace=True)
                    except (Exception, SystemExit):
                        # An empty reflector would say that every server has stopped.
                        self.reflectors.pop(key, None)
                        self.reflectors.update({key: old} if old else {})
                        return False
                self.reflectors[key].on_failure = None
        return True

    async def until_running(self) -> None:
        """KubeSpawner looks at ever longer intervals. This looks at its own cache, and often."""
        # With either of these, the pod may be waiting for what KubeSpawner creates next.
        if not (self.internal_ssl or self.after_pod_created_hook):
            key = f"{self.namespace}/{self.pod_name}"
            while not self.is_pod_running(self.pod_reflector.pods.get(key)):  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def spawn_is_over(self) -> None:
        if self._spawn_future:
            await asyncio.wait([self._spawn_future])

    async def stop_as_the_hub_would(self, proxy: Any) -> None:
        if self.pending:
            return
        self._stop_pending = True
        try:
            await proxy.delete_user(self.user, self.name)
            await self.user.stop(self.name)
        except Exception:
            self.log.exception("Could not stop %s", self.pod_name)
        finally:
            self._stop_pending = False

    @default("options_form")
    def _render_each_time(self) -> Any:
        # KubeSpawner renders a fixed list only once, and would miss a newly stored choice.
        return self._profile_form

    async def _profile_form(self, _: object) -> str:
        profiles = await self.profiles()
        return str(self._render_options_form(profiles)) if profiles else ""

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
