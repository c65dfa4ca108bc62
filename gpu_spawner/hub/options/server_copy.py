"""A copy of a user's server pod, built by the same profiles, hooks and KubeSpawner code."""

import asyncio
import secrets
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any, NoReturn

from gpu_spawner.core.model.settings import parse_count
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.formats.k8s.pod_edits import containers
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options import profile_list
from gpu_spawner.hub.options.build import PodBuilder
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.gpus import Trial
from gpu_spawner.hub.options.names import (
    DURATION,
    GPU,
    GPU_MEANWHILE,
    GPU_MEMORY,
    GPU_MODEL,
    PROFILE,
    TEAM,
)
from gpu_spawner.hub.options.resolve import hold_to_profiles
from gpu_spawner.hub.pod import admission, secret
from gpu_spawner.hub.pod.user_pod import Terms, UserPod
from gpu_spawner.queue.overview import SERVER

_OUR_OPTIONS = (GPU, GPU_MODEL, GPU_MEMORY, DURATION, TEAM, PROFILE)
_SERVING = ("ports", "livenessProbe", "readinessProbe", "startupProbe")


class ServerCopy:
    """Takes a second Spawner object through a start, as far as the pod that it would create.

    That object is not the hub's, so nothing that a hook does to it touches the real server.
    `asked` has the options that differ from the server's. The copy has one GPU unless they say
    otherwise, or its profile gives it some.
    """

    # `resolve_options` sets these.
    choices: Choices
    _builder: PodBuilder

    def __init__(
        self, server: SpawnerBase, asked: Json, labels: Mapping[str, str], spare: bool = False
    ) -> None:
        own = server.user_options if server.active else server.record.accepted_options
        self.spawner = spawner = server.second_spawner()
        self.notices: list[str] = []
        self._asked, self._labels, self._spare = asked, labels, spare
        self._inherited = deepcopy(own) if isinstance(own, dict) else {}
        self._inherited.pop(GPU_MEANWHILE, None)
        self._server_is_active = server.active
        self._count: int | None = None  # that was asked for, where our own option does not give it
        self._name = f"copy-{secrets.token_hex(8)}"
        self._built: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        spawner.copy, spawner.user_options = self, self._inherited | asked
        # No token exists with this value. It shows where the server's token would have gone.
        spawner.api_token, spawner.internal_ssl = secrets.token_hex(16), False

    def own_pod(self, servers: UserPod) -> UserPod:
        labels = {**servers.labels, **self._labels}
        return replace(servers, name=self._name, labels=labels, annotations={}, background=True)

    async def build(self) -> tuple[Json, Terms, Trial]:
        """Return the pod and its verdict, once `run_steps_before_hooks` has been awaited.

        Raises `Refusal` if the pod can never run.
        """
        spawner = self.spawner
        steps: asyncio.Future[Any] = asyncio.create_task(spawner.run_remaining_steps())
        try:
            await asyncio.wait([steps, self._built], return_when=asyncio.FIRST_COMPLETED)
            if not self._built.done():
                steps.result()
                raise Refusal("This hub's spawner builds no pod to copy. Tell your hub's admin.")
        finally:
            steps.cancel()
        pod, cluster = self._unserved(self._built.result()), self.choices.queue.cluster
        if self._count == 0:
            pod = self._builder.without_gpus(pod)
        terms = await self._builder.finish(pod, spawner.user_options)
        trial = await self._builder.check(pod, await admission.dry_run(cluster.client, pod), terms)
        if self._count not in (None, given := spawner.context.gpu_count(trial.workload)):
            raise Refusal(
                f"Here GPUs come with a profile, and this one has {given}. Leave out the option "
                '"gpu", or choose another profile.'
            )
        await admission.give_gpus(cluster, pod, trial.source)
        return pod, terms, trial

    def hide_environment(self, pod: Json, secret_name: str) -> dict[str, str]:
        """Move the pod's variables to a Secret of this name, and return that Secret's data."""
        return secret.extract(pod, secret_name, self.spawner.api_token)

    # `GPUSpawner` calls the rest, where it would call a server's `Launch`.

    async def resolve_options(self) -> None:
        self.choices = choices = await Choices.load(self.spawner)
        self._builder, asked, choices.spare = PodBuilder(choices), self._asked, self._spare
        choices.stored = replace(choices.stored, gpu=0, duration=0)
        if self._server_is_active:
            choices.stored = replace(choices.stored, size="", image="")
        if choices.owns(GPU, self._inherited | asked):
            self._asked = asked = self._with_profiles_gpus(asked)
        resolved = await choices.resolve(asked, self._inherited)
        self._refuse_unknown(resolved.options)
        if asked.get(GPU) is None and self._takes_one_gpu(resolved.options):
            resolved = await choices.resolve(asked | {GPU: 1}, self._inherited)
        elif (
            asked.get(GPU) is None and choices.chooses_gpus and choices.owns(GPU, resolved.options)
        ):
            resolved.options[GPU] = 0
        self.spawner.user_options, self.notices = resolved.options, resolved.notices

    def check_options(self, profiles: list[Json]) -> None:
        self.notices += hold_to_profiles(profiles, self.spawner.user_options, self._asked)

    async def add_gpus(self) -> None:
        await self._builder.add_gpus(self._asked)

    async def take(self, pod: Json) -> NoReturn:
        """Keep the pod, and wait to be cancelled, so that no later step of a start is taken."""
        self._built.set_result(dict(pod))
        raise await asyncio.Future[Exception]()

    def _with_profiles_gpus(self, asked: Json) -> Json:
        """Note a count that must be the profile's own, or 0, and return the other options."""
        count, chooses = parse_count(asked.get(GPU)), self.choices.chooses_gpus
        self._count = count if count == 0 or not chooses else None
        if chooses:
            return asked
        for name in (GPU_MODEL, GPU_MEMORY):
            if name in asked and self.choices.owns(name, self._inherited | asked):
                raise Refusal(f'Here GPUs come with a profile. Leave out the option "{name}".')
        return {name: value for name, value in asked.items() if name != GPU or count is None}

    def _takes_one_gpu(self, options: Json) -> bool:
        choices = self.choices
        if not (choices.chooses_gpus and choices.owns(GPU, options) and choices.gpus.most):
            return False
        _, pod = choices.base_pod(options)
        requests = convert(pod["spec"], PodSpec).requests("spec")
        gpus = choices.queue.cluster.settings.gpus(requests)
        return not (gpus or self.spawner.user_pod.claims_gpus(pod))

    def _refuse_unknown(self, options: Json) -> None:
        """A site's own form may have options of any name, so those of the server are known too."""
        sites = profile_list.options_of(self.choices.profile(options))
        known = {*_OUR_OPTIONS, *sites, *(name + profile_list.UNLISTED for name in sites)}
        known.update(self._inherited)
        if unknown := next((name for name in self._asked if name not in known), None):
            raise UnknownOption(unknown, known)

    def _unserved(self, pod: Json) -> Json:
        """Return the pod without its token, and without all that makes it a server."""
        meta, token = pod["metadata"], self.spawner.api_token
        meta |= {"name": self._name, "labels": meta.get("labels", {}) | dict(self._labels)}
        # A server's Service selects pods by this label.
        for marks in (meta["labels"], meta.get("annotations", {})):
            marks.pop(SERVER, None)
        for container in containers(pod["spec"]):
            env: list[Any] = container.get("env", [])
            env[:] = (variable for variable in env if token not in variable.get("value", ""))
        for field in _SERVING:
            pod["spec"]["containers"][0].pop(field, None)
        pod["spec"]["restartPolicy"] = "Never"
        return pod


class UnknownOption(Refusal):
    def __init__(self, name: str, known: set[str]) -> None:
        listed = ", ".join(sorted(known))
        super().__init__(f'There is no option "{name[:40]}".{suggest(name, known)} Use: {listed}.')
        self.name, self.known = name, known
