"""Answering an AdmissionReview. Nothing here writes to the cluster."""

import base64
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import replace

from gpu_spawner.core.fit.pod_defaults import tolerations_for
from gpu_spawner.formats.k8s.dra_devices import DEVICE_CLASSES
from gpu_spawner.formats.k8s.pod_edits import (
    containers,
    model_in,
    names_gpus,
    normalize_gpus,
    tolerate,
)
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    convert,
    without_blanks,
)
from gpu_spawner.formats.kserve.inference_service import MESH_LABEL, SERVICE_LABEL, SERVICES
from gpu_spawner.formats.kserve.llm_inference_service import LLM_SERVICES
from gpu_spawner.formats.kserve.serving_runtime import CLUSTER_RUNTIMES, RUNTIMES, ServingPod
from gpu_spawner.serving import manifests, queueing
from gpu_spawner.serving.pods import Pods, of_runtime
from gpu_spawner.serving.policy import Finding, Policy

R = TypeVar("R")

_RUNTIME_KINDS = {kind.resource.kind: kind for kind in (RUNTIMES, CLUSTER_RUNTIMES)}


class _KindName(Fields):
    kind: str


class Request(Fields):
    uid: str
    kind: _KindName
    operation: Literal["CREATE", "UPDATE", "DELETE", "CONNECT"]
    namespace: str = ""
    dry_run: bool = False
    object: Json | None = None
    old_object: Json | None = None


class _Review(Fields):
    request: Request


def read_request(body: bytes) -> Request:
    """Return the request in an AdmissionReview, or raise `FormatError`."""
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
        try:
            convert(found["metadata"] | {"managedFields": None}, Meta, f"request.{name}.metadata")
        except FormatError as error:
            raise FormatError(f"This is not an AdmissionReview: {error}") from None
    return request


@dataclass(frozen=True)
class Reviewer:
    """Answers the mutating and the validating review of one request."""

    policy: Policy
    backend_of: Callable[[str], queueing.Capabilities]  # of what admits GPU pods in a namespace
    templates: list[Json] = field(default_factory=list)  # that a pod now names, to be created

    def mutate(self, request: Request) -> Json:
        """Answer with our edits. What cannot be read is left as it is, for `validate` to refuse."""
        if not request.object or _needs_no_review(request):
            return answer(request)
        try:
            before, after = self._completed(request, request.object)
        except FormatError:
            return answer(request)
        patch = [
            {"op": "add", "path": f"/{field}", "value": after[field]}
            for field in ("metadata", "spec")
            if after[field] != before[field]
        ]
        encoded = base64.b64encode(msgspec.json.encode(patch)).decode()
        return answer(request, {"patchType": "JSONPatch", "patch": encoded} if patch else {})

    def _completed(self, request: Request, written: Json) -> tuple[Json, Json]:
        """Return the object before and after our edits."""
        kind, settings = request.kind.kind, self.policy.settings
        before = written if kind == "Pod" else without_blanks(written)
        after = deepcopy(before)
        old = without_blanks(request.old_object) if request.operation == "UPDATE" else None
        if old and kind != "Pod":
            manifests.follow_lowered_limits(old["spec"], after["spec"], settings)
        if reader := _RUNTIME_KINDS.get(kind):
            reader.from_json(before)
            manifests.complete_runtime(after["spec"], settings)
            if old and (was := _readable(reader, old)):
                edited = after["spec"], of_runtime(reader.from_json(after))
                manifests.carry_placement((old["spec"], of_runtime(was)), edited, settings)
        elif kind == "InferenceService":
            self._complete_service(_in_namespace(after, request), old)
        elif kind == "Pod" and not old:
            self._complete_pod(after, request.namespace, request.dry_run)
        return before, after

    def _complete_service(self, new: Json, old: Json | None) -> None:
        policy = self.policy
        policy.complete(new)
        if old and (was := _readable(SERVICES, old)):
            before, after = policy.resolve(was), policy.resolve(SERVICES.from_json(new))
            edit = (old["spec"], before), (new["spec"], after)
            manifests.carry_service_placement(*edit, policy.settings, was.ready)

    def _complete_pod(self, pod: Json, namespace: str, dry_run: bool) -> None:
        settings, pods = self.policy.settings, _pods(pod)
        requested, limited = pods.spec.requests("spec"), pods.spec.limits("spec")
        self._place(pod, pods)
        # The API server refuses a request that differs from its limit, unless we paper over it.
        if names_gpus(pod["spec"], settings) and settings.gpus(requested) == settings.gpus(limited):
            normalize_gpus(pod["spec"], settings)
        pods = self.policy.with_claims(namespace, pods)
        for resource in settings.gpus(pods.claimed.amounts):
            tolerate(pod["spec"], tolerations_for(settings, resource, model_in(pod["spec"])))
        # A dry run may create no template, and would be refused for naming one that is missing.
        if self.policy.capacity and pods.gpus(settings) and not dry_run:
            source = self.policy.capacity.source_for(namespace, _pods(pod))
            source.give(pod["spec"], settings)
            self.templates.extend(filter(None, [source.template]))
        if self._takes_gpus(pods):
            queueing.enqueue(pod, self.backend_of(namespace), namespace, settings)

    def _place(self, pod: Json, pods: Pods) -> None:
        settings, spec = self.policy.settings, pod["spec"]
        gpus = pods.gpus_by_resource(settings)
        is_model = {SERVICE_LABEL, MESH_LABEL} & set(pod["metadata"].get("labels") or ())
        # A device that we do not count as a GPU, or a claim, may well be on the GPU nodes.
        has_device = spec.get("resourceClaims") or any("/" in n for n in pods.spec.requests("spec"))
        if is_model and (gpus or not has_device):
            limits = ((one.get("resources") or {}).get("limits") or () for one in containers(spec))
            named = [name for names in limits for name in names if settings.is_gpu(name)]
            manifests.place(spec, gpus, named, settings)

    def validate(self, request: Request) -> Json:
        if not request.object or _needs_no_review(request):
            return answer(request)
        try:
            finding = self._judge(request, request.object)
        except FormatError as error:
            finding = Finding(f"This {request.kind.kind}", str(error))
            # It was unreadable before, so this edit may be a scale-down. Its pods are reviewed.
            if self._was_unreadable(request):
                finding = Finding(finding.title, warnings=[str(error)])
        response: Json = {"warnings": finding.warnings} if finding.warnings else {}
        return answer(request, response, refusal=finding.message)

    def _judge(self, request: Request, written: Json) -> Finding:
        kind, policy = request.kind.kind, self.policy
        new = _in_namespace(written, request)
        old = request.old_object if request.operation == "UPDATE" else None
        if kind == "Pod":
            return self._judge_pod(new, old)
        if kind == "InferenceService":
            return policy.judge_service(SERVICES.from_json(new), _readable(SERVICES, old))
        if kind == "LLMInferenceService":
            return policy.judge_llm(LLM_SERVICES.from_json(new), _readable(LLM_SERVICES, old))
        if reader := _RUNTIME_KINDS.get(kind):
            return policy.judge_runtime(reader.from_json(new), _readable(reader, old))
        return Finding(kind)

    def _was_unreadable(self, request: Request) -> bool:
        if request.kind.kind == "Pod" or request.operation != "UPDATE" or not request.old_object:
            return False
        try:
            self._judge(replace(request, operation="CREATE"), request.old_object)
        except FormatError:
            return True
        return False

    def _judge_pod(self, pod: Json, old: Json | None) -> Finding:
        policy, namespace = self.policy, pod["metadata"]["namespace"]
        backend = self.backend_of(namespace)
        if old:
            return Finding("This edit", queueing.objection_to_edit(old, pod, backend))
        pods = policy.with_claims(namespace, _pods(pod))
        if not self._takes_gpus(pods):
            return Finding("This pod")
        finding = policy.judge_pod(convert(pod, Object).metadata, pods)
        if policy.trouble:
            finding.refusal = f"its GPU limit cannot be checked: {policy.trouble}"
        elif not finding.refusal:
            finding.refusal = queueing.objection_to_new(pod, backend, namespace, policy.settings)
        return finding

    def _takes_gpus(self, pods: Pods) -> bool:
        """Return whether it may have GPUs. An uncounted claim may, if there is any DeviceClass."""
        source = self.policy.source
        may = source.records(DEVICE_CLASSES) or source.trouble(DEVICE_CLASSES)
        return bool(pods.gpus(self.policy.settings) or (pods.claimed.uncounted and may))


def _pods(pod: Json) -> Pods:
    return Pods("spec", convert(pod["spec"], ServingPod, "spec"), 1)


def _in_namespace(manifest: Json, request: Request) -> Json:
    return manifest | {"metadata": manifest["metadata"] | {"namespace": request.namespace}}


def _needs_no_review(request: Request) -> bool:
    """Pass deletions and edits to finalizers or labels, where a patch would start a rollout."""
    old, new = request.old_object, request.object
    if request.operation != "UPDATE" or request.kind.kind == "Pod" or not (old and new):
        return request.operation not in ("CREATE", "UPDATE")
    before, after = ((one["spec"], one["metadata"].get("annotations")) for one in (old, new))
    return before == after or "deletionTimestamp" in new["metadata"]


def _readable(kind: Kind[R], manifest: Json | None) -> R | None:
    """Return the record, or None. An old object may be malformed, and must be open to repair."""
    try:
        return kind.from_json(manifest) if manifest else None
    except FormatError:
        return None


def answer(request: Request, fields: Json | None = None, refusal: str = "") -> Json:
    """Return the AdmissionReview that allows a request, unless there is a `refusal`."""
    response = {"uid": request.uid, "allowed": not refusal, **(fields or {})}
    if refusal:
        response["status"] = {"code": 403, "message": refusal}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
