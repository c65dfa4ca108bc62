"""Background jobs in the cluster: the ConfigMap that lists a user's, and their pods."""

import base64
import gzip
import zlib
from collections.abc import Mapping
from datetime import datetime
from hashlib import sha256

import msgspec

from gpu_spawner.core.model.job import JobList, JobPod
from gpu_spawner.formats.k8s.pod import HUB_USER, PODS
from gpu_spawner.formats.k8s.pod import JOB_LABEL as JOB_LABEL
from gpu_spawner.formats.kind import Condition, Fields, FormatError, Json, Kind, Object, seconds

# On a ConfigMap that lists jobs, and on their Secrets. Its value is that of the hub's own label.
LIST_LABEL = "gpu-spawner/jobs"
# A ConfigMap holds 1 MiB, and is written whole each time that one job of an array moves.
_KEY = "jobs.json.gz"


def job_id_in(labels: Mapping[str, str]) -> int | None:
    """Any author can write the label, so it may be no number."""
    text = labels.get(JOB_LABEL, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None


def list_name(hub: str, user: str) -> str:
    return f"gpu-spawner-jobs-{sha256(f'{hub}/{user}'.encode()).hexdigest()[:16]}"


def write_list(jobs: JobList, hub: str, namespace: str) -> Json:
    meta = {
        "name": list_name(hub, jobs.user),
        "namespace": namespace,
        "labels": {LIST_LABEL: hub},
        "annotations": {HUB_USER: jobs.user},
    }
    packed = gzip.compress(msgspec.json.encode(jobs), compresslevel=1)
    return {"metadata": meta, "binaryData": {_KEY: base64.b64encode(packed).decode()}}


def read_list(config_map: Json) -> JobList:
    try:
        packed = base64.b64decode(config_map.get("binaryData", {}).get(_KEY, ""))
        return msgspec.json.decode(gzip.decompress(packed), type=JobList)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise FormatError(f"binaryData.{_KEY}: {error}.") from None


class _State(Fields):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class _States(Fields):
    waiting: _State | None = None
    running: _State | None = None
    terminated: _State | None = None


class _Container(Fields):
    name: str = ""
    image: str = ""
    state: _States = msgspec.field(default_factory=_States)


class _Spec(Fields):
    node_name: str = ""
    containers: list[_Container] = []


class _Status(Fields):
    phase: str = "Pending"
    reason: str = ""
    conditions: list[Condition] = []
    init_container_statuses: list[_Container] = []
    container_statuses: list[_Container] = []


class _Pod(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read_pod(pod: _Pod) -> JobPod:
    meta, status, main = pod.metadata, pod.status, pod.spec.containers[0]
    # The kubelet lists containers by name, and not in the order of the spec.
    own = next((one for one in status.container_statuses if one.name == main.name), main)
    stuck = next((one for one in status.init_container_statuses if one.state.waiting), own)
    ran, over = own.state.running or own.state.terminated or _State(), own.state.terminated
    true = {one.type: one for one in status.conditions if one.true}
    gone_by = seconds(meta.deletion_timestamp)
    return JobPod(
        key=meta.key,
        user=meta.annotation(HUB_USER),
        uid=meta.uid,
        image=stuck.image,
        node=pod.spec.node_name,
        scheduled=seconds(true.get("PodScheduled", Condition()).last_transition_time),
        started=seconds(ran.started_at),
        waiting=stuck.state.waiting.reason if stuck.state.waiting else "",
        exit_code=over.exit_code if over else None,
        exit_reason=ran.reason,
        exit_message=ran.message,
        exited=seconds(ran.finished_at),
        finished=status.phase in ("Succeeded", "Failed"),
        failure=status.reason,
        disruption=true.get("DisruptionTarget", Condition()).reason,
        deleted=gone_by and gone_by - meta.deletion_grace_period_seconds,
        gone_by=gone_by,
    )


JOB_PODS = Kind(PODS.resource, _Pod, _read_pod, label=JOB_LABEL, narrows=True)
