"""Keeping a pod's secrets out of its AppWrapper, which far more people can read."""

import base64
import re

from gpu_spawner.formats.k8s.config_map import SECRETS
from gpu_spawner.formats.k8s.pod_edits import containers
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import ApiError, Client, retry_through_outage
from gpu_spawner.queue.backends.base import Submission

TOKEN = "JUPYTERHUB_API_TOKEN"

# The variables that may stay in the pod. Any other could hold a credential.
_PUBLIC = re.compile(r"(JUPYTERHUB_(?!.*(TOKEN|SECRET|PASSWORD))|JUPYTER_IMAGE|NVIDIA_|MEM_|CPU_)")
_SYNTAX = re.compile(r"(\$\$|\$\([^)]*\))")
# The names that Services and admission webhooks give to variables, and those that `envFrom` can.
_SUPPLIED = re.compile(r"[A-Z0-9_]+|(https?|no|all)_proxy")
_KEY = re.compile(r"[A-Za-z0-9_.-]+")


def secret_name(wrapper_name: str) -> str:
    # The suffix avoids KubeSpawner's own Secret for internal_ssl, which has the pod's name.
    return f"{wrapper_name}.env"


def extract(pod: Json, name: str, token: str) -> dict[str, str]:
    """Move the pod's variables to a Secret of this name. The result is that Secret's data.

    The kubelet expands `$(NAME)` only in a value that is written in the pod. So a value's
    references stay there, and each run of text between them becomes a variable of its own.
    """
    data = {}

    def moved(key: str, text: str) -> Json:
        data[key] = text
        return {"secretKeyRef": {"name": name, "key": key}}

    for index, container in enumerate(containers(pod["spec"])):
        env = container.get("env", [])
        names = {variable["name"] for variable in env}
        pieces: list[tuple[int, Json]] = []
        for position, variable in enumerate(env):
            value = variable.get("value")
            if not value or (_PUBLIC.match(variable["name"]) and token not in value):
                continue
            key = TOKEN if value == token else f"{index}.{position}"
            parts = _split(variable.pop("value"), container)
            if len(parts) == 1:
                variable["valueFrom"] = moved(key, parts[0])
                continue
            for at in range(0, len(parts), 2):
                if parts[at]:
                    piece = f"GPU_SPAWNER_TEXT_{len(pieces)}"
                    source = moved(f"{key}.{at}", parts[at])
                    pieces.append((position, {"name": piece, "valueFrom": source}))
                    parts[at] = f"$({piece})"
            variable["value"] = "".join(parts)
        for position, variable in reversed(pieces):
            env.insert(position, variable)
        for field in ("command", "args"):
            if field in container and TOKEN in names:
                container[field] = [word.replace(token, f"$({TOKEN})") for word in container[field]]
    return data


def _split(value: str, container: Json) -> list[str]:
    """Text, as the container is to see it, and references by turns. Text is first and last."""
    parts = [""]
    for at, word in enumerate(_SYNTAX.split(value)):
        if at % 2 and word == "$$":
            parts[-1] += "$"
        elif at % 2 and _may_be_defined(word[2:-1], container):
            parts += [word, ""]
        else:
            parts[-1] += word
    return parts


def _may_be_defined(name: str, container: Json) -> bool:
    """If not, it only looks like a reference, and may be part of a password."""
    prefixes = tuple(source.get("prefix") or "" for source in container.get("envFrom", ()))
    return bool(
        any(variable["name"] == name for variable in container["env"])
        or _SUPPLIED.fullmatch(name)
        or (name.startswith(prefixes) and _KEY.fullmatch(name))
    )


@retry_through_outage
async def token_in(client: Client, namespace: str, wrapper_name: str) -> str:
    found = await client.get(SECRETS, namespace, secret_name(wrapper_name)) or {}
    return base64.b64decode(found.get("data", {}).get(TOKEN, "")).decode()


async def delete(client: Client, namespace: str, wrapper_name: str) -> None:
    await client.delete(SECRETS, namespace, secret_name(wrapper_name))


async def restore(client: Client, owner: Submission, data: dict[str, str]) -> None:
    """Write the Secret again if it has gone."""
    if not await client.get(SECRETS, owner.meta.namespace, secret_name(owner.workload.name)):
        await write(client, owner, data)


async def write(client: Client, owner: Submission, data: dict[str, str]) -> None:
    meta = owner.meta
    metadata = {
        "name": secret_name(owner.workload.name),
        "namespace": meta.namespace,
        "labels": {key: value for key, value in meta.labels.items() if "jupyter" in key},
        "ownerReferences": [owner.resource.owner_reference(meta.name, meta.uid)],
    }
    await put(client, metadata, data)


async def put(client: Client, metadata: Json, data: dict[str, str]) -> None:
    """Create a Secret, in place of any that has its name."""
    manifest = {"metadata": metadata, "stringData": data}
    try:
        await client.create(SECRETS, manifest)
    except ApiError as error:
        if error.status != 409:
            raise
        # Zero to JupyterHub lets the hub create and delete Secrets, but not update them.
        await client.delete(SECRETS, metadata["namespace"], metadata["name"])
        await client.create(SECRETS, manifest)
