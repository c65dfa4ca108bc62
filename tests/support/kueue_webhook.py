"""A stand-in for Kueue's mutating webhook, which the real API server calls on loopback."""

import base64
import json
import ssl
import tempfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from gpu_spawner.demo.control_plane import write_loopback_certificate
from gpu_spawner.demo.process import LOOPBACK
from tests.support.manifests import pod
from tests.support.waiting import eventually

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_GATE = {"name": "kueue.x-k8s.io/admission"}
_NAME = "kueue-mutating-webhook-configuration"


def _changes(cluster, found):
    """A JSON patch that holds the object back, if it has a queue or `default` gives it one."""
    meta, spec = found["metadata"], found["spec"]
    labels = meta.get("labels", {})
    if any(owner["kind"] == "AppWrapper" for owner in meta.get("ownerReferences", ())):
        return []
    if QUEUE_LABEL not in labels and not cluster.get("LocalQueue", "default"):
        return []
    values = {"/metadata/labels": {QUEUE_LABEL: "default"} | labels}
    if found["kind"] == "Deployment":
        queue = {QUEUE_LABEL: labels.get(QUEUE_LABEL, "default")}
        values["/spec/template/metadata/labels"] = spec["template"]["metadata"]["labels"] | queue
    elif found["kind"] == "Pod":
        others = [gate for gate in spec.get("schedulingGates", ()) if gate != _GATE]
        values["/spec/schedulingGates"] = [*others, _GATE]
    else:
        values["/spec/suspend"] = True
    return [{"op": "add", "path": path, "value": value} for path, value in values.items()]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        patch = json.dumps(_changes(self.server.cluster, request["object"])).encode()
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
        response["patch"] = base64.b64encode(patch).decode()
        body = json.dumps(review | {"response": response}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _configuration(namespace, port, certificate):
    kinds = (
        ("", "v1", "pods"),
        ("apps", "v1", "deployments"),
        ("workload.codeflare.dev", "v1beta2", "appwrappers"),
    )
    webhook = {
        "name": "mutate.kb.io",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "timeoutSeconds": 30,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "clientConfig": {
            "url": f"https://{LOOPBACK}:{port}",
            "caBundle": base64.b64encode(certificate.read_bytes()).decode(),
        },
        "rules": [
            {"apiGroups": [g], "apiVersions": [v], "resources": [r], "operations": ["CREATE"]}
            for g, v, r in kinds
        ],
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": _NAME},
        "webhooks": [webhook],
    }


def _is_called(cluster):
    probe = pod("probe")
    probe["metadata"]["labels"] = {QUEUE_LABEL: "any"}
    pods = f"/api/v1/namespaces/{cluster.namespace}/pods?dryRun=All"
    return "schedulingGates" in cluster.plane.api.create(pods, probe)["spec"]


@contextmanager
def serving(cluster):
    """It stays registered afterwards, and fails closed, as that of a Kueue that is down does."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ThreadingHTTPServer((LOOPBACK, 0), _Handler) as server,
    ):
        certificate, key = write_loopback_certificate(Path(directory))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        server.socket, server.cluster = tls.wrap_socket(server.socket, server_side=True), cluster
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            cluster.create(_configuration(cluster.namespace, server.server_port, certificate))
            eventually(lambda: _is_called(cluster))
            yield
        finally:
            server.shutdown()
