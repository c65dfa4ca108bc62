"""A user's pod in the queue: its wrapper, its Secret, and the GPUs that it was given."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.gpus import ANY_GPU, GpuModel, GpuNeed, model_on
from gpu_spawner.core.model.resources import NOTHING
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.appwrapper.wrapper import annotations_for
from gpu_spawner.formats.k8s.pod import HUB_USER, PODS, USER
from gpu_spawner.formats.k8s.pod_edits import containers, gpus_of
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.hub.pod import secret
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Queue, QueueError, Request
from gpu_spawner.queue.backends.base import Submission

# Kueue adds a suffix to a wrapper's name, and the result must fit a DNS label's 63 characters.
_MAX_NAME = 61


@dataclass(frozen=True, slots=True)
class Terms:
    """What a user asks of the queue, beside the pod itself."""

    team: str
    need: GpuNeed = ANY_GPU
    duration: int = 0  # seconds, or 0 for the whole time limit
    spare: bool = False


@dataclass(frozen=True, slots=True)
class UserPod:
    """One pod by its name, whether or not it has been submitted."""

    queue: Queue
    namespace: str
    name: str
    user: str
    priority: int
    # Those of its wrapper, which say whose it is and what it is for.
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    # Nobody waits to use it, so it always queues, needs no confirmation, and no culler ends it.
    background: bool = False

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def wrapper_name(self) -> str:
        return wrapper_name(self.name)

    @property
    def in_cluster(self) -> Pod | None:
        return self.queue.cluster.watch(PODS).records.get(self.key)

    def find(self) -> Submission | None:
        return self.queue.find(self.wrapper_name, self.namespace)

    def is_wrapped_by(self, submission: Submission) -> bool:
        """Whether this is its own wrapper, and not a copy of the labels and annotations."""
        return submission.workload.key == f"{self.namespace}/{self.wrapper_name}"

    def request(self, manifest: Json, terms: Terms) -> Request:
        settings, labels = self.queue.cluster.settings, manifest["metadata"].get("labels") or {}
        has_gpus = any(gpus_of(container, settings) for container in containers(manifest["spec"]))
        has_gpus = has_gpus or self.claims_gpus(manifest)
        limits = filter(None, [terms.duration, settings.time_limit_for(terms.team)])
        names = {USER: self.user, HUB_USER: self.user, **self.annotations}
        # KubeSpawner has made these names fit for labels.
        escaped = {key: labels[key] for key in (HUB_USER, *self.annotations) if key in labels}
        return Request(
            name=self.wrapper_name,
            namespace=self.namespace,
            objects=[manifest],
            team=terms.team,
            priority=self.priority,
            time_limit=min(limits, default=None) if has_gpus or self.background else None,
            flexible=not terms.duration,
            # A server's new pod would have an address that the hub's proxy does not know. Whether
            # a job runs again is the hub's to decide.
            requeue=False,
            attended=not self.background,
            spare=terms.spare,
            labels={**self.labels, **escaped},
            annotations=names | annotations_for(terms.need),
        )

    def claims_gpus(self, manifest: Json) -> bool:
        """A claim that cannot be counted is taken for one to GPUs, if the cluster may have DRA."""
        spec, cluster = manifest["spec"], self.queue.cluster
        uses = spec.get("resourceClaims") and convert(spec, PodSpec).pod_set().device_claims
        if not uses:
            return False
        claims = cluster.snapshot().claims
        need = claims.need(self.namespace, uses)
        may_have_dra = claims.inventory.classes or claims.unreadable
        return bool(cluster.settings.gpus(need.amounts) or (need.uncounted and may_have_dra))

    async def submit(self, manifest: Json, terms: Terms, secret_data: dict[str, str]) -> None:
        """Submit the wrapper and then its Secret, whose data is from `secret.extract`.

        The Secret needs the wrapper's uid for its owner reference. If the pod is created first,
        the kubelet waits for the Secret.
        """
        await self.queue.submit(self.request(manifest, terms))
        if submission := self.find():
            await secret.write(self.queue.cluster.client, submission, secret_data)

    async def delete(self) -> bool:
        """Delete the wrapper and its Secret. Returns False if the cluster did not answer."""
        try:
            await self.queue.cancel(self.wrapper_name, self.namespace)
            await secret.delete(self.queue.cluster.client, self.namespace, self.wrapper_name)
        except (ApiError, QueueError):
            return False
        return True

    def gpus(self, workload: Workload | None) -> dict[GpuModel, int]:
        """Return its GPUs by model. Only its node can say, as a request may allow several models.

        With no workload, as on a cluster that has no queue, the count is that of the pod.
        """
        cluster, pod = self.queue.cluster, self.in_cluster
        in_pod = pod.requests if pod else NOTHING
        asked = cluster.counted(workload).request.demand if workload else in_pod
        gpus = cluster.settings.gpus(asked)
        # The snapshot's nodes, unlike the cache's, show the devices of a DRA driver.
        nodes = cluster.snapshot().nodes if gpus else ()
        labels = next((node.labels for node in nodes if pod and node.name == pod.node), {})
        return {model_on(labels, name): count for name, count in gpus.items()}


def wrapper_name(pod_name: str) -> str:
    if len(pod_name) <= _MAX_NAME and "." not in pod_name:
        return pod_name
    readable = re.sub(r"[^a-z0-9]+", "-", pod_name)[: _MAX_NAME - 17].rstrip("-")
    return f"{readable}-{sha256(pod_name.encode()).hexdigest()[:16]}"
