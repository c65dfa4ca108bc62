"""Answering an AdmissionReview. Nothing here has a side effect, so a dry run is like any other."""

import base64
from copy import deepcopy
from dataclasses import dataclass
from typing import Literal, TypeVar

import msgspec

from gpu_spawner.formats.gpu_pod import settle_gpus
from gpu_spawner.formats.inference_service import SERVICES
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Object,
    convert,
    without_blanks,
)
from gpu_spawner.formats.serving_runtime import CLUSTER_RUNTIMES, RUNTIMES, ServingPod
from gpu_spawner.serving import gate, shaping
from gpu_spawner.serving.merging import Pods
from gpu_spawner.serving.policy import KINDS, Finding, Policy

R = TypeVar("R")

_RUNTIME_KINDS = {kind.resource.kind: kind for kind in (RUNTIMES, CLUSTER_RUNTIMES)}


class _KindName(Fields):
    kind: str


class Request(Fields):
    uid: str
    kind: _KindName
    operation: Literal["CREATE", "UPDATE", "DELETE", "CONNECT"]
    namespace: str = ""
    object: Json | None = None
    old_object: Json | None = None


class _Review(Fields):
    request: Request


def read_request(body: bytes) -> Request:
    try:
        request = msgspec.json.decode(body, type=_Review).request
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"This is not an AdmissionReview: {error}.") from None
    needed = {"CREATE": ["object"], "UPDATE": ["object", "old_object"]}.get(request.operation, [])
    for name in needed:
        found = getattr(request, name)
        if not (
            found and all(isinstance(found.setdefault(f, {}), dict) for f in ("metadata", "spec"))
        ):
            raise FormatError(f"This is not an AdmissionReview: request.{name} is not an object.")
    return request


@dataclass(frozen=True)
class Reviewer:
    policy: Policy
    gates: bool  # whether our dispatcher admits GPU pods here

    def mutate(self, request: Request) -> Json:
        """What cannot be read is left as it is, for `validate` to refuse."""
        if not request.object or request.operation not in ("CREATE", "UPDATE"):
            return _answer(request)
        try:
            before, after = self._completed(request, request.object)
        except FormatError:
            return _answer(request)
        patch = [
            {"op": "add", "path": f"/{field}", "value": after[field]}
            for field in ("metadata", "spec")
            if after[field] != before[field]
        ]
        encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
        return _answer(request, {"patchType": "JSONPatch", "patch": encoded} if patch else {})

    def _completed(self, request: Request, written: Json) -> tuple[Json, Json]:
        kind, settings = request.kind.kind, self.policy.settings
        before = written if kind == "Pod" else without_blanks(written)
        after = deepcopy(before)
        if kind in _RUNTIME_KINDS:
            _RUNTIME_KINDS[kind].from_json(before)
            shaping.complete_runtime(after["spec"], settings)
        elif kind == "InferenceService":
            self.policy.complete(_in_namespace(after, request))
        elif kind == "Pod" and request.operation == "CREATE":
            has_gpus = _pods(before).gpus(settings)
            settle_gpus(after["spec"], settings)
            if has_gpus and self.gates:
                gate.close(after)
        return before, after

    def validate(self, request: Request) -> Json:
        if not request.object or request.operation not in ("CREATE", "UPDATE"):
            return _answer(request)
        try:
            finding = self._judge(request, request.object)
        except FormatError as error:
            finding = Finding(f"This {request.kind.kind}", str(error))
        response: Json = {"warnings": finding.warnings} if finding.warnings else {}
        if finding.refusal:
            response |= {"allowed": False, "status": {"code": 403, "message": finding.message}}
        return _answer(request, response)

    def _judge(self, request: Request, written: Json) -> Finding:
        kind, policy = request.kind.kind, self.policy
        new = _in_namespace(written, request)
        old = request.old_object if request.operation == "UPDATE" else None
        if kind == "Pod":
            return self._judge_pod(new, old)
        # A change to finalizers or labels alone, as in a deletion, is never ours to judge.
        if old and (new["metadata"].get("deletionTimestamp") or _same(old, new)):
            return Finding(kind)
        if kind == "InferenceService":
            return policy.judge_service(SERVICES.from_json(new), _readable(SERVICES, old))
        if reader := _RUNTIME_KINDS.get(kind):
            return policy.judge_runtime(reader.from_json(new), _readable(reader, old))
        return Finding(kind)

    def _judge_pod(self, pod: Json, old: Json | None) -> Finding:
        if old:
            return Finding("This edit", gate.objection_to_edit(old, pod))
        pods = _pods(pod)
        if not pods.gpus(self.policy.settings):
            return Finding("This pod")
        finding = self.policy.judge_pod(convert(pod, Object).metadata, pods)
        if blind := next(filter(None, map(self.policy.source.trouble, KINDS)), ""):
            finding.refusal = f"its ceiling cannot be checked: {blind}"
        if self.gates:
            finding.refusal = finding.refusal or gate.objection_to_new(pod)
        return finding


def _pods(pod: Json) -> Pods:
    return Pods("spec", convert(pod["spec"], ServingPod, "spec"), 1)


def _in_namespace(manifest: Json, request: Request) -> Json:
    return manifest | {"metadata": manifest["metadata"] | {"namespace": request.namespace}}


def _same(old: Json, new: Json) -> bool:
    annotations = (one["metadata"].get("annotations") for one in (old, new))
    return bool(old["spec"] == new["spec"] and next(annotations) == next(annotations))


def _readable(kind: Kind[R], manifest: Json | None) -> R | None:
    """An object from before the webhook may be malformed. That must not block its repair."""
    try:
        return kind.from_json(manifest) if manifest else None
    except FormatError:
        return None


def _answer(request: Request, response: Json | None = None) -> Json:
    return {
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": {"uid": request.uid, "allowed": True, **(response or {})},
    }
