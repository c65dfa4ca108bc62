"""The service accounts and Secrets that an object's pods would hold."""

from collections.abc import Iterator
from typing import Any

from gpu_spawner.formats.kind import Json

_ACCOUNT_FIELDS = ("serviceAccountName", "serviceAccount")
# A Secret is named by a field `secretName`, or by the `name` under one of these.
_SECRET_PARENTS = ("secret", "secretRef", "secretKeyRef", "nodePublishSecretRef")


def credentials_in(manifest: Json) -> dict[str, str]:
    """Each as "Kind/name", with a field that names it. Image pull Secrets never reach a pod."""
    return dict(_walk(manifest, ""))


def _walk(node: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _walk(item, f"{path}[{index}]")
    elif isinstance(node, dict):
        if "containers" in node:
            yield from _account(node, path)
        for key, value in node.items():
            if isinstance(value, dict | list):
                yield from _walk(value, f"{path}.{key}")
            elif key == "secretName" or (key == "name" and path.endswith(_SECRET_PARENTS)):
                yield f"Secret/{value}", f"{path}.{key}"


def _account(spec: Json, path: str) -> Iterator[tuple[str, str]]:
    field = next(filter(spec.get, _ACCOUNT_FIELDS), _ACCOUNT_FIELDS[0])
    name = spec.get(field) or "default"
    # Every pod has an account. KubeSpawner leaves it at `default` and turns its token off.
    if name != "default" or _has_token(spec):
        yield f"ServiceAccount/{name}", f"{path}.{field}"


def _has_token(spec: Json) -> bool:
    mounted = spec.get("automountServiceAccountToken") is not False
    return mounted or _has_key(spec.get("volumes"), "serviceAccountToken")


def _has_key(node: Any, key: str) -> bool:
    if isinstance(node, dict):
        return key in node or _has_key(list(node.values()), key)
    return isinstance(node, list) and any(_has_key(item, key) for item in node)
