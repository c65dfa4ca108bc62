"""What the code in `options`, `server` and `web` may ask of a spawner.

`GPUSpawner` imports those folders, so they cannot import it. They take this base class instead.
"""

from collections.abc import Iterable
from typing import Any, Protocol
from urllib.parse import quote

from jupyterhub.utils import url_path_join

from gpu_spawner.core.quota.owner import HUB_LABEL
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.hub.progress_events import ProgressEvents
from gpu_spawner.hub.server_record import ServerRecord
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.hub.upstream.adapter import KubeSpawnerAdapter
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.overview import SERVER


class LaunchControls(Protocol):
    """What a button can do to a start. `server.start.Launch` implements it."""

    @property
    def cancelled(self) -> bool:
        """Whether the spawn was cancelled, so that the server is about to be stopped."""

    @property
    def may_start_without_gpus(self) -> bool: ...

    async def start_without_gpus(self) -> None: ...

    def interrupt(self, refusal: Refusal) -> bool:
        """End the start with this refusal. Returns False if the start is not under way."""


class Copying(Protocol):
    """What a spawner builds in place of a server. `options.server_copy.ServerCopy` is one."""

    def own_pod(self, servers: UserPod) -> UserPod: ...


class SpawnerBase(GPUSpawnerTraits, KubeSpawnerAdapter):
    """KubeSpawner with our settings, and the record of its server."""

    launch: LaunchControls | None = None  # None unless this hub process began the present run
    copy: Copying | None = None  # set on a second Spawner object, which starts no server

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._record = ServerRecord()
        self.progress_events = ProgressEvents()
        self.overrides = Overrides(self)
        self.known_teams: tuple[float, list[str]] = 0, []  # until when, and the user's teams
        super().__init__(*args, **kwargs)
        self.configured_profiles = _copied(self.profile_list)  # before any hook could change it
        if isinstance(self.user_options, dict):
            self._record = self._record.with_accepted_options(self.user_options)

    @property
    def record(self) -> ServerRecord:
        return self._record

    def advance(self, record: ServerRecord) -> None:
        """Take the result of one of the record's transitions, and save it."""
        before, self._record = self._record, record
        if record.to_state() != before.to_state() and not self.copy:
            self.save_state()

    def get_state(self) -> Json:
        state: Json = super().get_state()
        return state | self._record.to_state()

    def load_state(self, state: Json) -> None:
        super().load_state(state)
        saved = ServerRecord.from_state(state, active=bool(self.server))
        self._record = saved.with_accepted_options(self._record.accepted_options)

    def clear_state(self) -> None:
        self._record = self._record.stop()
        self.overrides.undo()
        super().clear_state()

    @property
    def context(self) -> HubContext:
        context: HubContext = self.attached
        return context

    @property
    def user_pod(self) -> UserPod:
        """This server's pod. It needs `context.connect()` to have returned."""
        pod = UserPod(
            self.context.queue,
            self.namespace,
            self.pod_name,
            self.user.name,
            self.queue_priority,
            labels={HUB_LABEL: self.context.label},
            annotations={SERVER: self.name},
        )
        return self.copy.own_pod(pod) if self.copy else pod

    @property
    def gpus_held(self) -> int:
        """The GPUs that count towards its user's cap.

        A start counts once it has passed its check, even before it has a wrapper. Otherwise two
        starts at once could both slip under the cap.
        """
        submission, record = self.user_pod.find(), self.record
        submitted = submission.workload if submission else None
        workload = record.workload if self.launch and not record.kept_place else submitted
        return self.context.gpu_count(workload) if workload else 0

    @property
    def place_in_line(self) -> Submission | None:
        """Its wrapper if that waits, as one does that was kept across a restart of the hub."""
        submission = None if self.record.left_line else self.user_pod.find()
        return submission if submission and submission.workload.phase.in_line else None

    def api_url(self, action: str) -> str:
        """Return the address of one of the routes in `web.server_routes`, for this server."""
        return self.page_url(f"api/gpu/{action}")

    def page_url(self, page: str) -> str:
        """Return the address of one of the hub's pages about this server, such as "spawn"."""
        names = self.user.escaped_name, quote(self.name, safe="")
        return str(url_path_join(self.hub.base_url, page, *names))

    async def preview_form(self, data: dict[str, list[str]]) -> Json:
        """Return what would happen if the spawn form were submitted with these fields."""
        raise NotImplementedError


def server_of(submission: Submission) -> tuple[str, str] | None:
    """Return the names of the user and server that a wrapper is for, if it is a server's."""
    if SERVER not in submission.meta.annotations:
        return None
    return submission.meta.annotation(HUB_USER), submission.meta.annotation(SERVER)


class Overrides:
    """Changes to a spawner's traits that are undone, since the hub reuses it for the next start."""

    def __init__(self, spawner: object) -> None:
        self._spawner = spawner
        self._originals: dict[str, Any] = {}

    def protect(self, names: Iterable[str]) -> None:
        """Remember these traits, and give the spawner copies, as all users may share one value."""
        for name in names:
            if name not in self._originals and hasattr(self._spawner, name):
                self._originals[name] = getattr(self._spawner, name)
                setattr(self._spawner, name, _copied(self._originals[name]))

    def original(self, name: str) -> Any:
        return self._originals.get(name, getattr(self._spawner, name))

    def undo(self) -> None:
        for name, value in self._originals.items():
            setattr(self._spawner, name, value)
        self._originals.clear()


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, this leaves alone the callables and objects that a trait may hold."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value
