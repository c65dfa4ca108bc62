"""Config for a hub whose otherwise stock KubeSpawner logs what upstream does with it."""

import asyncio
import json

from jupyterhub.app import JupyterHub
from kubespawner import KubeSpawner
from tornado.web import HTTPError

from gpu_spawner.hub.upstream.app import HubApp

MARKER = "upstream did: "


def record(user, name, value=None):
    JupyterHub.instance().log.info("%s%s", MARKER, json.dumps([user, name, value]))


class RecordingSpawner(KubeSpawner):
    """The user "refused" is refused, "broken" fails, and "waiting" never finishes starting."""

    def record(self, name, value=None):
        record(self.user.name, name, value)

    def clear_state(self):
        self.record("clear_state")
        super().clear_state()

    def run_pre_spawn_hook(self):
        settings = self.handler.settings
        self.record("run_pre_spawn_hook")
        self.record("failure_count", settings.get("failure_count", 0))
        self.record("orm_spawner.user_options", self.orm_spawner.user_options)
        self.record("handler._finished", self.handler._finished)
        self.record("_proxy_pending", self._proxy_pending)
        if self.user.name == "refused":
            raise HTTPError(400, "Refused.")
        if self.user.name == "broken":
            raise RuntimeError("Broken.")
        if self.user.name == "waiting":
            settings["concurrent_spawn_limit"] += 1
            settings["active_server_limit"] += 1
        self.start_timeout = 120

    async def start(self):
        self.record("start")
        self.record("_spawn_future", not self._spawn_future.done())
        # This would end the start at once, if the hub read it again.
        self.start_timeout = 0
        await asyncio.sleep(0)
        self.start_timeout = 120
        if self.user.name == "waiting":
            await asyncio.Event().wait()
        await self._record_reflectors()
        await self._record_service()
        return await super().start()

    async def _record_reflectors(self):
        watches = {"pods": self._start_watching_pods, "events": self._start_watching_events}
        for kind, start_watching in watches.items():
            key = self._get_reflector_key(kind)
            await start_watching()
            old = self.reflectors[key]
            await start_watching(replace=True)
            new = self.reflectors[key]
            facts = {
                "replaced": new is not old,
                "loaded": new.first_load_future.done(),
                "watching": not new.watch_task.done(),
                "has on_failure": hasattr(new, "on_failure"),
            }
            self.record(f"_start_watching_{kind}", facts)

    async def _record_service(self):
        hub, service = HubApp(JupyterHub.instance()), JupyterHub.instance()._service_map["idle"]
        died = [hub.service_has_died("idle")]
        first = service.proc
        first.kill()
        first.wait()
        died.append(hub.service_has_died("idle"))
        await hub.restart_service_if_dead("idle")
        async with asyncio.timeout(20):
            while service.proc is first:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        self.record("service_has_died", [*died, service.proc.poll() is not None])

    async def load_user_options(self):
        self.record("load_user_options")
        await super().load_user_options()

    def _apply_overrides(self, spawner_override):
        self.record("_apply_overrides")
        super()._apply_overrides(spawner_override)

    async def _make_create_pod_request(self, pod, request_timeout):
        self.record("_make_create_pod_request", pod.metadata.labels.get("hook"))
        return await super()._make_create_pod_request(pod, request_timeout)


def modify_pod(spawner, pod):
    spawner.record("modify_pod_hook")
    pod.metadata.labels["hook"] = "ran"
    return pod


def configure(c):
    c.JupyterHub.spawner_class = RecordingSpawner
    c.JupyterHub.services = [{"name": "idle", "command": ["sleep", "300"]}]
    c.JupyterHub.concurrent_spawn_limit = c.JupyterHub.active_server_limit = 1
    c.KubeSpawner.start_timeout = 0
    c.KubeSpawner.modify_pod_hook = modify_pod
    c.KubeSpawner.profile_list = [{"display_name": "One", "kubespawner_override": {"cpu_limit": 1}}]
