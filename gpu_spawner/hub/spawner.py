"""GPUSpawner: the life of a server, with each step delegated."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from jupyterhub.utils import maybe_future
from traitlets import default

from gpu_spawner.formats.kind import Json
from gpu_spawner.hub import startup
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.configured import served_namespaces
from gpu_spawner.hub.errors import OTHER
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.pod_preview import SHAPING_TRAITS
from gpu_spawner.hub.options.scale_up import NoMachine
from gpu_spawner.hub.options.server_copy import ServerCopy
from gpu_spawner.hub.progress_events import ProgressEvents
from gpu_spawner.hub.server import status, stop
from gpu_spawner.hub.server.start import Failures, Launch
from gpu_spawner.hub.spawn_page import form
from gpu_spawner.hub.upstream.app import HubApp


class GPUSpawner(SpawnerBase):
    """A KubeSpawner that checks GPU capacity, and queues heavy servers as AppWrappers."""

    launch: Launch | None
    copy: ServerCopy | None
    _form_choices: Choices | None = None  # those on the spawn page that was last shown

    @classmethod
    def set_up_hub(cls, hub: HubApp) -> None:
        startup.set_up(hub, served_namespaces(hub.config, GPUSpawner))

    async def get_options_form(self) -> str:
        self._form_choices = choices = await Choices.load(self)
        remembered = await choices.resolve({}, self.record.accepted_options)
        self.user_options = remembered.options
        return await form.render(choices, remembered, await super().get_options_form() or "")

    async def preview_form(self, data: dict[str, list[str]]) -> Json:
        # An open page can outlive the Spawner object that rendered it, and even the hub process.
        if self._form_choices is None:
            await self.run_auth_state_hook(await self.user.get_auth_state())
            self._form_choices = await Choices.load(self)
        await self._form_choices.look_again()
        return await form.update(self._form_choices, form.fields_in(data))

    async def run_options_from_form(self, form_data: Json) -> Json:
        return await form.read(self, form_data, super().run_options_from_form)

    async def options_from_query(self, query_data: Json) -> Json:
        return await self.run_options_from_form(query_data)

    async def run_pre_spawn_hook(self) -> None:
        # We are not told when a site's hook changes one of these.
        self.overrides.protect((*SHAPING_TRAITS, "environment", "start_timeout"))
        if self.copy:
            await self.copy.resolve_options()
            await maybe_future(super().run_pre_spawn_hook())
            return
        self.advance(self.record.stop().begin(uuid4().hex))
        self.launch = Launch(self)
        async with self.launch.failures.recorded():
            await self.launch.resolve_options()
            await maybe_future(super().run_pre_spawn_hook())
        self.launch.deadline.take_over()

    async def start(self) -> Any:
        if self.copy:
            await self.revive_reflectors()
            return await super().start()
        assert self.launch, "the hub runs the pre-spawn hook before it starts a server"
        async with self.launch.under_way():
            await self.revive_reflectors()
            try:
                return await super().start()
            except NoMachine:
                await self.launch.give_up_gpus()
            return await super().start()

    async def load_user_options(self) -> None:
        await super().load_user_options()
        if steps := self.copy or self.launch:
            await steps.add_gpus()

    def check_options(self, profiles: list[Json]) -> None:
        if steps := self.copy or self.launch:
            steps.check_options(profiles)

    def options_were_rejected(self) -> None:
        if not self.copy:
            failures = Failures(self)
            failures.refuse(OTHER)
            failures.close()

    def before_override(self, names: Iterable[str]) -> None:
        self.overrides.protect(names)

    async def create_pod(self, pod: Json, directly: Callable[[], Any]) -> bool:
        if self.copy:
            return await self.copy.take(pod)
        assert self.launch
        return await self.launch.create(pod, directly)

    async def progress(self) -> AsyncIterator[Json]:
        async for event in self.progress_events.follow():
            yield event
        async with aclosing(super().progress()) as events:
            async for event in events:
                yield event

    @property
    def ready(self) -> bool:
        # For a moment after a start is cancelled, the hub takes the server for ready and would
        # send the progress page a false "ready" event.
        cancelled = self.launch and self.launch.cancelled
        return bool(super().ready) and not (cancelled or self.record.phase.starts_through_queue)

    async def poll(self) -> int | None:
        return await stop.poll(self, super().poll)

    async def stop(self, now: bool = False) -> None:
        # The wrapper goes first, or a pod could be admitted after KubeSpawner has looked for one.
        # A site's own code may stop a copy, whose pod name is that of the real server.
        if not self.copy and await stop.remove_wrapper(self):
            await super().stop(now)

    def clear_state(self) -> None:
        if self.launch:
            self.launch.failures.close()
            self.launch, self.progress_events = None, ProgressEvents()
        super().clear_state()

    @default("apply_user_options")
    def _options_are_applied_at_start(self) -> Callable[["GPUSpawner", Json], None]:
        # Without a hook here, the hub logs that every option was ignored.
        return lambda spawner, options: None

    @default("progress_ready_hook")
    def _tell_notices_when_ready(self) -> Callable[["GPUSpawner", Json], Json]:
        return lambda spawner, event: spawner.progress_events.with_notices(
            status.announcing_start(spawner.record, event)
        )
