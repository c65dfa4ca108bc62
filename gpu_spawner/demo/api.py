"""The Kubernetes API as plain dicts, over the official synchronous client."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import urllib3
from kubernetes import client, config, dynamic

from gpu_spawner.formats.kind import Json, Resource

# The client declares itself typed, but much of it is not.
# mypy: allow-untyped-calls


ApiError = client.ApiException
#: Everything that a request can raise: a refusal, or no answer.
REQUEST_ERRORS = (ApiError, urllib3.exceptions.HTTPError, OSError)

_TIMEOUT_SECONDS = 30


class Api:
    """Requests by path. Keyword arguments are query parameters, in Kubernetes' own spelling."""

    def __init__(self, kubeconfig: Path) -> None:
        settings = client.Configuration()
        config.load_kube_config(str(kubeconfig), client_configuration=settings)
        # The server is on loopback, whatever HTTPS_PROXY says; and callers decide what to retry.
        settings.proxy = None
        settings.retries = False
        self._transport = client.ApiClient(settings)
        # Callers give paths, so the discovery that the client would cache on disk is not needed.
        self._client = dynamic.DynamicClient(self._transport, discoverer=lambda *_: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._transport.close()

    def get(self, path: str, *, accept: str = "application/json", **query: str) -> Json:
        return self._json("GET", path, query, header_params={"Accept": accept})

    def find(self, path: str) -> Json | None:
        """Like `get`, but None for an object that does not exist."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def create(self, path: str, body: Json) -> Json:
        return self._json("POST", path, {}, body=body)

    def patch(self, path: str, body: Json) -> Json:
        """Apply a JSON merge patch."""
        return self._json("PATCH", path, {}, body=body, content_type="application/merge-patch+json")

    def delete(self, path: str, options: Json | None = None) -> None:
        """Delete an object, if it still exists."""
        try:
            self._json("DELETE", path, {}, body=options)
        except ApiError as error:
            if error.status != 404:
                raise

    def watch(self, path: str, **query: str) -> Iterator[Json]:
        """Yield watch events until the server ends the stream."""
        with self._send("GET", path, {"watch": "true", **query}) as response:
            yield from map(json.loads, response)

    def is_ready(self) -> bool:
        try:
            return bool(self._send("GET", "/readyz", {}, _request_timeout=5).data == b"ok")
        except REQUEST_ERRORS:
            return False

    def _json(self, method: str, path: str, query: dict[str, str], **options: Any) -> Json:
        response = self._send(method, path, query, _request_timeout=_TIMEOUT_SECONDS, **options)
        document: Json = json.loads(response.data)
        return document

    def _send(self, method: str, path: str, query: dict[str, str], **options: Any) -> Any:
        return self._client.request(
            method, path, query_params=list(query.items()), serialize=False, **options
        )


def schemaless_crd(resource: Resource, **version_fields: object) -> Json:
    """Return a CRD that accepts any fields, for a kind whose controller the demo does not run."""
    version = {
        "name": resource.api_version.rpartition("/")[2],
        "served": True,
        "storage": True,
        "schema": {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        },
        **version_fields,
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{resource.group}"},
        "spec": {
            "group": resource.group,
            "scope": "Namespaced" if resource.namespaced else "Cluster",
            "names": {"kind": resource.kind, "plural": resource.plural},
            "versions": [version],
        },
    }
