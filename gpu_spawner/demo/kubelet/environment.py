"""A container's environment, with its references to other objects resolved."""

import base64
import re
from collections.abc import Mapping

from gpu_spawner.demo.api import Api
from gpu_spawner.demo.kubelet import services, status
from gpu_spawner.formats.kind import Json


class MissingReferenceError(Exception):
    """A Secret, a ConfigMap or a key that the container needs does not exist yet."""


def resolve(api: Api, pod: Json, container: Json) -> dict[str, str]:
    env = services.variables(api, pod)
    for source in container.get("envFrom", ()):
        if "secretRef" in source:
            data = _data(api, pod, "secret", source["secretRef"])
        else:
            data = _data(api, pod, "configmap", source["configMapRef"])
        env |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for variable in container.get("env", ()):
        if "valueFrom" not in variable:
            env[variable["name"]] = expand(variable.get("value", ""), env)
        elif (value := _value_from(api, pod, variable["valueFrom"])) is not None:
            env[variable["name"]] = value
    return env


def expand(text: str, env: Mapping[str, str]) -> str:
    """Replace `$(NAME)` where NAME is defined, and `$$` with `$`, as Kubernetes does."""
    return re.sub(
        r"\$\$|\$\(([^)]+)\)", lambda match: env.get(match[1], match[0]) if match[1] else "$", text
    )


def _value_from(api: Api, pod: Json, source: Json) -> str | None:
    match source:
        case {"secretKeyRef": reference}:
            return _key(api, pod, "secret", reference)
        case {"configMapKeyRef": reference}:
            return _key(api, pod, "configmap", reference)
        case {"fieldRef": {"fieldPath": path}}:
            return _field(pod, path)
    return None


def _key(api: Api, pod: Json, kind: str, reference: Json) -> str | None:
    value = _data(api, pod, kind, reference).get(reference["key"])
    if value is None and not reference.get("optional"):
        raise MissingReferenceError(f'{kind} "{reference["name"]}" has no key {reference["key"]}')
    return value


def _data(api: Api, pod: Json, kind: str, reference: Json) -> dict[str, str]:
    namespace, name = pod["metadata"]["namespace"], reference["name"]
    found = api.find(f"/api/v1/namespaces/{namespace}/{kind}s/{name}")
    if found is None and not reference.get("optional"):
        raise MissingReferenceError(f'{kind} "{name}" not found')
    data: dict[str, str] = (found or {}).get("data", {})
    if kind == "secret":
        return {key: base64.b64decode(value).decode() for key, value in data.items()}
    return data


def _field(pod: Json, path: str) -> str:
    if path in ("status.podIP", "status.podIPs"):
        return status.address(pod)
    if subscript := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path):
        return str(pod["metadata"].get(subscript[1], {}).get(subscript[2], ""))
    section, field = path.split(".")
    return str(pod[section].get(field, ""))
