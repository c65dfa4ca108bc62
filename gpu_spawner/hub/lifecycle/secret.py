"""Keeping a server's secrets out of its AppWrapper, which far more people can read."""

import base64
import re

from gpu_spawner.formats.k8s.gpu_pod import containers
from gpu_spawner.formats.k8s.secret import SECRETS
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.queue.backends.base import Ticket

TOKEN = "JUPYTERHUB_API_TOKEN"

# The variables that may stay in the pod. Any other could hold a credential.
_PUBLIC = re.compile(r"(JUPYTERHUB_(?!.*(TOKEN|SECRET|PASSWORD))|JUPYTER_IMAGE|NVIDIA_|MEM_|CPU_)")
_REFERENCE = re.compile(r"\$\(([^)]*)\)")


def secret_name(wrapper_name: str) -> str:
    # The suffix avoids KubeSpawner's own Secret for internal_ssl, which has the pod's name.
    return f"{wrapper_name}.env"


def extract(pod: Json, name: str, token: str) -> dict[str, str]:
    """Move the pod's variables to a Secret of this name. The result is that Secret's data."""
    data = {}
    for index, container in enumerate(containers(pod["spec"])):
        env = container.get("env", [])
        names = {variable["name"] for variable in env}
        for position, variable in enumerate(env):
            value = variable.get("value")
            # Leave a value that refers to another variable: the kubelet expands $(NAME) only in
            # values that are written in the pod.
            if not value or names.intersection(_REFERENCE.findall(value)):
                continue
            if token in value or not _PUBLIC.match(variable["name"]):
                key = TOKEN if value == token else f"{index}.{position}"
                data[key] = variable.pop("value").replace("$$", "$")
                variable["valueFrom"] = {"secretKeyRef": {"name": name, "key": key}}
        for field in ("command", "args"):
            if field in container and TOKEN in names:
                container[field] = [word.replace(token, f"$({TOKEN})") for word in container[field]]
    return data


async def token_in(client: Client, namespace: str, wrapper_name: str) -> str:
    found = await client.get(SECRETS, namespace, secret_name(wrapper_name)) or {}
    return base64.b64decode(found.get("data", {}).get(TOKEN, "")).decode()


async def delete(client: Client, namespace: str, wrapper_name: str) -> None:
    await client.delete(SECRETS, namespace, secret_name(wrapper_name))


async def restore(client: Client, owner: Ticket, data: dict[str, str]) -> None:
    """Write the Secret again if it has gone."""
    if not await client.get(SECRETS, owner.meta.namespace, secret_name(owner.workload.name)):
        await write(client, owner, data)


async def write(client: Client, owner: Ticket, data: dict[str, str]) -> None:
    meta = owner.meta
    manifest = {
        "metadata": {
            "name": secret_name(owner.workload.name),
            "namespace": meta.namespace,
            "labels": {key: value for key, value in meta.labels.items() if "jupyter" in key},
            "ownerReferences": [owner.resource.owner_reference(meta.name, meta.uid)],
        },
        "stringData": data,
    }
    try:
        await client.create(SECRETS, manifest)
    except ApiError as error:
        if error.status != 409:
            raise
        # Zero to JupyterHub lets the hub create and delete Secrets, but not update them.
        await delete(client, meta.namespace, owner.workload.name)
        await client.create(SECRETS, manifest)
