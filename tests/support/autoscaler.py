"""Stand-ins for cluster-autoscaler and Karpenter, each with one pool of T4 machines."""

import time
from collections.abc import Sequence

from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.constraints import Placement
from gpu_spawner.demo.api import Api, schemaless_crd
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.machines import Polling
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.k8s.pod_constraints import VOLUMES
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.node_pools import KARPENTER_POOLS

POOL_LABELS = {
    "cloud.google.com/gke-nodepool": "t4",
    "cloud.google.com/gke-accelerator": "nvidia-tesla-t4",
}


CSI_ZONE = "topology.gke.io/zone"
HOSTNAME = "kubernetes.io/hostname"


class Autoscaler(Polling):
    """Answers each pod that the scheduler cannot place, once.

    As the real one does, it tries the pod on a template that has only the labels which the cloud
    knows. Feature discovery adds its own after the node has booted. Once the pool has a node, the
    template is a copy of that one with another name and hostname. Preferences are not read.
    """

    def __init__(
        self, api: Api, maximum: int, zones: Sequence[str] = ("a", "b"), boot_seconds: float = 0
    ) -> None:
        super().__init__(api)
        self.maximum, self.boot_seconds = maximum, boot_seconds
        self._zones = zones
        self._answered: set[str] = set()
        self._booting: list[tuple[float, Json]] = []
        self._added = 0

    def _step(self) -> None:
        for pod in self._api.get("/api/v1/pods", fieldSelector="spec.nodeName=")["items"]:
            self._answer(pod)
        while self._booting and self._booting[0][0] + self.boot_seconds < time.monotonic():
            self._boot(self._booting.pop(0)[1])

    def _answer(self, pod: Json) -> None:
        meta, record = pod["metadata"], PODS.from_json(pod)
        if meta["uid"] in self._answered or not (record.unschedulable and record.placement):
            return
        able = [
            node
            for node in map(self._template, self._zones)
            if self._added < self.maximum
            and self._suits(NODES.from_json(node), pod, record.placement)
        ]
        self._tell(pod, "TriggeredScaleUp" if able else "NotTriggerScaleUp")
        self._answered.add(meta["uid"])
        if able:
            self._added += 1
            self._booting.append((time.monotonic(), able[0]))

    def _tell(self, pod: Json, reason: str) -> None:
        meta = pod["metadata"]
        about = {"kind": "Pod", **{key: meta[key] for key in ("name", "namespace", "uid")}}
        event = {
            "metadata": {"generateName": meta["name"]},
            "involvedObject": about,
            "type": "Normal",
            "message": "The autoscaler has looked at this pod.",
            "lastTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "reason": reason,
        }
        self._api.create(f"/api/v1/namespaces/{meta['namespace']}/events", event)

    def _labels(self) -> dict[str, str]:
        present = (node["metadata"]["labels"] for node in self._api.get("/api/v1/nodes")["items"])
        copied = next((one for one in present if POOL_LABELS.items() <= one.items()), POOL_LABELS)
        return {key: value for key, value in copied.items() if key != HOSTNAME}

    def _template(self, zone: str) -> Json:
        labels = self._labels() | {"topology.kubernetes.io/zone": zone, CSI_ZONE: zone}
        return nodes.manifest(f"t4-{self._added}", gpus=1, labels=labels, taints=[nodes.GPU_TAINT])

    def _suits(self, node: Node, pod: Json, placement: Placement) -> bool:
        mounted = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
        claims = {(pod["metadata"]["namespace"], one["claimName"]) for one in mounted if one}
        bound = map(VOLUMES.from_json, self._api.get("/api/v1/persistentvolumes")["items"])
        return node.accepts(placement) and all(
            volume.reach.matches(node.name, node.labels)
            for claim, volume in filter(None, bound)
            if claim in claims
        )

    def _boot(self, node: Json) -> None:
        node["metadata"]["labels"] |= nodes.gpu_labels(1, "Tesla-T4", 15360)
        nodes.add(self._api, node)


class Karpenter(Autoscaler):
    """Ignores a pod whose constraints have the hostname label, or any `matchFields`.

    Older releases check preferred terms as well as required ones, and so does this.
    """

    LABELS = POOL_LABELS | {"karpenter.sh/nodepool": "t4"}

    @staticmethod
    def install(cluster) -> None:
        resource = KARPENTER_POOLS.resource
        cluster.create(crd := schemaless_crd(resource))
        cluster.kubectl("wait", "--for=condition=Established", "crd", crd["metadata"]["name"])
        header = {"apiVersion": resource.api_version, "kind": resource.kind}
        cluster.plane.api.create(
            "/apis/karpenter.sh/v1/nodepools", header | {"metadata": {"name": "t4"}}
        )

    def _answer(self, pod: Json) -> None:
        affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
        preferred = affinity.get("preferredDuringSchedulingIgnoredDuringExecution", ())
        terms = [*required.get("nodeSelectorTerms", ()), *(one["preference"] for one in preferred)]
        keys = [one["key"] for term in terms for one in term.get("matchExpressions", ())]
        keys += pod["spec"].get("nodeSelector", ())
        if HOSTNAME not in keys and not any("matchFields" in term for term in terms):
            super()._answer(pod)

    def _tell(self, pod: Json, reason: str) -> None:
        super()._tell(pod, "Nominated" if reason == "TriggeredScaleUp" else "FailedScheduling")

    def _labels(self) -> dict[str, str]:
        return self.LABELS
