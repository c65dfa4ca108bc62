"""A job's objects in the cluster: the Secret with what it is to run, and each run's pod."""

import base64
import math
import re
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from hashlib import sha256
from importlib import resources
from typing import Any

import msgspec

from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.job import Job, JobList, JobPod, JobTemplate
from gpu_spawner.core.model.verdict import OverBudget, VolumeInUse
from gpu_spawner.core.quota.owner import HUB_LABEL
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from gpu_spawner.formats.jobs import JOB_LABEL, JOB_PODS, LIST_LABEL, list_name
from gpu_spawner.formats.k8s.config_map import SECRETS
from gpu_spawner.formats.k8s.pod import HUB_USER, PODS
from gpu_spawner.formats.kind import Json, Kind
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.options import budgets
from gpu_spawner.hub.pod import secret
from gpu_spawner.hub.pod.user_pod import Terms, UserPod
from gpu_spawner.hub.pod.volumes import PodVolumes, claims_in
from gpu_spawner.kube.cache import Cache

FOLDER = "gpu-jobs"  # in the user's home
_RUNNER = resources.files(__package__).joinpath("runner.py").read_text()
# `-I` keeps a user's own files, such as a `random.py` in their home, out of the runner's imports.
RUNNER_ARGS = ("python3", "-I", "-c", "import os; exec(os.environ.pop('GPU_SPAWNER_RUNNER'))")
_POD_KEY = "pod"


def files_of(job: Job, template: JobTemplate) -> str:
    """Return the path in the home, without its suffix, of a job's log and of its notebook."""
    name = re.sub(r"[^\w.-]+", "-", template.name)[:40].strip("-.")
    return f"{FOLDER}/{job.id}-{name or 'job'}"


class JobPods:
    """It needs `context.connect()` to have returned. `on_change` gets a pod's user."""

    def __init__(self, context: HubContext, on_change: Callable[[str], None]) -> None:
        self._context, self._on_change = context, on_change
        self._cache: Cache[JobPod] | None = None
        self._last_seen: dict[str, JobPod] = {}  # of deleted pods, until their job has been told
        self._followed: set[str] = set()
        self._manifests: dict[str, Json] = {}  # by the uid of their template

    @property
    def cache(self) -> Cache[JobPod]:
        """It is started on first use, so a hub with no jobs watches nothing more."""
        if self._cache is None:
            cluster = self._context.queue.cluster
            self._cache = cluster.watch(JOB_PODS)
            cluster.subscribe(self._note)
        return self._cache

    def _note(self, kind: Kind[Any], old: Any, new: Any) -> None:
        record = new or old
        if isinstance(record, JobPod):
            self._on_change(record.user)
            if not new and record.key in self._followed:
                self._last_seen[record.key] = record
        elif (meta := getattr(record, "meta", None)) and meta.label(JOB_LABEL):
            self._on_change(meta.annotation(HUB_USER))

    def run_of(self, jobs: JobList, job: Job) -> UserPod:
        """Return the pod of a job's present run, whether or not that has been submitted."""
        context, template = self._context, jobs.template_of(job)
        user = re.sub(r"[^a-z0-9]+", "-", jobs.user.lower())[:20].strip("-") or "user"
        return UserPod(
            context.queue,
            template.namespace,
            f"job-{user}-{job.id}-{job.run}-{template.uid}",
            jobs.user,
            template.priority,
            labels={HUB_LABEL: context.label, JOB_LABEL: str(job.id)},
            annotations={},
            background=True,
        )

    def live(self, run: UserPod) -> JobPod | None:
        return self.cache.records.get(run.key)

    def last_seen(self, run: UserPod) -> JobPod | None:
        """Return the pod's state, even if it has just been deleted."""
        self._followed.add(run.key)
        return self.live(run) or self._last_seen.get(run.key)

    async def store(
        self, user: str, template: JobTemplate, pod: Json, task: Json, data: dict[str, str]
    ) -> JobTemplate:
        """Write the Secret, and return the template with the digest of its pod.

        `data` has the variables that have been taken out of `pod`. The command is there too,
        where few can read it and Kubernetes expands nothing in it.
        """
        name, spec = self.secret_name(user, template.id), pod["spec"]
        main = spec["containers"][0]
        # The image's entry point stays, as for a server. With no `args`, `command` is the server.
        if not main.get("args"):
            main.pop("command", None)
        main |= {"args": list(RUNNER_ARGS), "terminationMessagePolicy": "FallbackToLogsOnError"}
        if template.spare:
            grace = spec.get("terminationGracePeriodSeconds", SHUTDOWN)
            spec["terminationGracePeriodSeconds"] = min(grace, SHUTDOWN)
        ours = {
            "GPU_SPAWNER_RUNNER": _RUNNER,
            "GPU_SPAWNER_JOB": msgspec.json.encode(task | {"gpus": template.gpus}).decode(),
        }
        main.setdefault("env", []).extend(
            {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in ours
        )
        labels = {LIST_LABEL: self._context.label}
        metadata = {"name": name, "namespace": template.namespace, "labels": labels}
        stored = msgspec.json.encode(pod)
        data = data | ours | {_POD_KEY: stored.decode()}
        await secret.put(self._context.queue.cluster.client, metadata, data)
        self._manifests[template.uid] = pod
        return replace(template, digest=sha256(stored).hexdigest()[:32])

    def secret_name(self, user: str, template_id: int) -> str:
        """One that a crash has left with no job is replaced by its user's next submission."""
        return f"{list_name(self._context.label, user)}-{template_id}"

    async def delete_secret(self, user: str, template: JobTemplate) -> None:
        client, name = self._context.queue.cluster.client, self.secret_name(user, template.id)
        await client.delete(SECRETS, template.namespace, name)
        self._manifests.pop(template.uid, None)

    async def manifest(self, user: str, template: JobTemplate) -> Json | None:
        """Return the pod that its jobs are copies of, or None if that was deleted or changed.

        A user may have rights in a namespace of their own, and must not choose what a hub submits.
        """
        if template.uid not in self._manifests:
            client, name = self._context.queue.cluster.client, self.secret_name(user, template.id)
            found = await client.get(SECRETS, template.namespace, name) or {}
            stored = base64.b64decode(found.get("data", {}).get(_POD_KEY, ""))
            if sha256(stored).hexdigest()[:32] != template.digest:
                return None
            self._manifests[template.uid] = msgspec.json.decode(stored)
        return self._manifests[template.uid]

    async def volume_in_use(self, jobs: JobList, template: JobTemplate) -> VolumeInUse | None:
        manifest = await self.manifest(jobs.user, template)
        if not (manifest and claims_in(manifest)):
            return None
        run, pod = self.run_of(jobs, Job(0, template.id)), deepcopy(manifest)
        volumes = await PodVolumes.load(run, pod)
        volumes.join(with_jobs=True)
        workload = volumes.backend.workload(run.request(pod, _terms(template)))
        return await volumes.backend.volume_in_use(run.queue.cluster.counted(workload))

    async def shortfall(self, jobs: JobList, template: JobTemplate) -> OverBudget | None:
        run = self.run_of(jobs, Job(0, template.id))
        backend = await budgets.budgeting_backend(run) if template.gpus else None
        if not (backend and (manifest := await self.manifest(jobs.user, template))):
            return None
        workload = backend.workload(run.request(manifest, _terms(template)))
        return await budgets.shortfall(backend, run.queue.cluster.counted(workload))

    async def submit(self, jobs: JobList, job: Job, manifest: Json, cut: OverBudget | None) -> None:
        """Submit a job's present run. Doing so again changes nothing."""
        run, template, pod = self.run_of(jobs, job), jobs.template_of(job), deepcopy(manifest)
        pod["metadata"]["name"] = run.name
        pod["metadata"]["labels"][JOB_LABEL] = str(job.id)
        limit = cut.fits if cut else run.request(pod, _terms(template)).time_limit
        variables = {
            "GPU_JOB_ID": job.id,
            "GPU_JOB_INDEX": job.index,
            "GPU_JOB_ATTEMPT": job.attempt,
            "GPU_JOB_TIME_LIMIT": limit or 0,
            "GPU_SPAWNER_FILES": files_of(job, template),
            "GPU_SPAWNER_RUN": run.name,
        }
        pod["spec"]["containers"][0]["env"].extend(
            {"name": name, "value": str(value)}
            for name, value in variables.items()
            if value is not None
        )
        if claims_in(pod):
            volumes = await PodVolumes.load(run, pod)
            volumes.join(with_jobs=True)
            volumes.hold_to_node(is_queued=True)
        self._followed.add(run.key)
        await run.queue.submit(run.request(pod, _terms(template)))

    async def remove(self, run: UserPod, leave_by: float) -> None:
        """Delete a run's pod and wrapper. The pod goes first, as only that can set its grace."""
        if (pod := self.live(run)) and not pod.deleted:
            grace = max(SHUTDOWN, math.floor(leave_by - time.time())) if leave_by else None
            client = run.queue.cluster.client
            await client.delete(PODS.resource, run.namespace, run.name, pod.uid, grace)
        if (submission := run.find()) and not submission.meta.deletion_timestamp:
            await run.queue.cancel(run.wrapper_name, run.namespace)
        self._followed.discard(run.key)
        self._last_seen.pop(run.key, None)


def _terms(template: JobTemplate) -> Terms:
    need = GpuNeed(template.gpu_models, template.gpu_memory)
    return Terms(template.team, need, template.duration, template.spare)
