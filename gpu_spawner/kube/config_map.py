"""Writing the ConfigMaps in which our processes keep things."""

from collections.abc import Awaitable, Callable

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import ApiError, Client, retry_on_conflict


@retry_on_conflict
async def write(
    client: Client, manifest: Json, edit: Callable[[Json], Awaitable[Json]] | None = None
) -> Json:
    """Create this ConfigMap or replace its contents, and return it as it is now stored.

    `edit` is for a ConfigMap that has other writers. It is given the present `data` and returns
    the new, and is called again if somebody else writes first.
    """
    if edit:
        meta = manifest["metadata"]
        found = await client.get(CONFIG_MAPS, meta["namespace"], meta["name"])
        data = (found or {}).get("data") or {}
        manifest = (found or manifest) | {"data": await edit(dict(data))}
        if manifest["data"] == data:
            return manifest
        return await (client.replace if found else client.create)(CONFIG_MAPS, manifest)
    try:
        return await client.replace(CONFIG_MAPS, manifest)
    except ApiError as error:
        if error.status != 404:
            raise
    return await client.create(CONFIG_MAPS, manifest)


async def write_key(client: Client, namespace: str, name: str, key: str, value: str) -> None:
    """Set one key, and leave the others as they are."""

    async def with_key(data: Json) -> Json:
        return data | {key: value}

    await write(client, {"metadata": {"name": name, "namespace": namespace}}, with_key)
