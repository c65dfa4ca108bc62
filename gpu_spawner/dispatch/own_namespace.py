"""What the dispatcher has to protect in its own namespace, and which wrappers it takes there."""

from gpu_spawner.core.model.own_namespace import Allows, OwnNamespace
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS, WRAPPER_LABEL
from gpu_spawner.kube.client import ApiError, Client


async def examine(client: Client, scope: DispatcherScope, shared: bool) -> OwnNamespace | None:
    """None if the dispatcher does not serve that namespace."""
    name = client.namespace
    if not scope.serves(name):
        return None
    credentials = await _credentials(client)
    # A dispatcher that is run from a laptop lands in `default`, and has no account there to lose.
    if shared or (name == "default" and not credentials):
        return OwnNamespace(name, Allows.ANY_WORK, credentials)
    # Anything on a wrapper could be forged, but our flags are the admin's. `configure` and the
    # chart both give the namespace of a hub's servers by its full name.
    if name in scope.namespaces:
        return OwnNamespace(name, Allows.SERVERS, credentials)
    # A dispatcher for all namespaces may have been started beside a hub. Where it has an account
    # to lose, only the hub's own pod is proof of that.
    beside_a_hub = not credentials or await _has_a_hub(client)
    return OwnNamespace(
        name, Allows.LABELLED_SERVERS if beside_a_hub else Allows.NOTHING, credentials
    )


async def _has_a_hub(client: Client) -> bool:
    labels = f"app=jupyterhub,component=hub,!{WRAPPER_LABEL}"
    try:
        return bool(await client.select(PODS.resource, client.namespace, labels=labels))
    except ApiError as error:
        if error.status != 403:
            raise
        return False


async def _credentials(client: Client) -> frozenset[str]:
    """Our service account, if it is in our own namespace."""
    prefix, _, account = (await client.username()).rpartition(":")
    ours = prefix == f"system:serviceaccount:{client.namespace}"
    return frozenset({f"ServiceAccount/{account}"} if ours else ())
