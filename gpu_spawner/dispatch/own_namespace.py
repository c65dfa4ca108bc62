"""What the dispatcher has to protect in its own namespace, and which wrappers it takes there."""

from gpu_spawner.core.model.own_namespace import Allows, OwnNamespace
from gpu_spawner.formats.k8s.credentials import credentials_in
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Resource
from gpu_spawner.kube.client import Client

_WHO_AM_I = Resource("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews", False)
_POD_NAME = "authentication.kubernetes.io/pod-name"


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
    allows = Allows.SERVERS if name in scope.namespaces else Allows.NOTHING
    return OwnNamespace(name, allows, credentials)


async def _credentials(client: Client) -> frozenset[str]:
    """Our service account if it is in our own namespace, and the Secrets that our pod holds."""
    user = (await client.create(_WHO_AM_I, {"metadata": {}}))["status"]["userInfo"]
    prefix, _, account = user["username"].rpartition(":")
    if prefix != f"system:serviceaccount:{client.namespace}":
        return frozenset()
    found = {f"ServiceAccount/{account}"}
    for name in user.get("extra", {}).get(_POD_NAME, ()):
        for pod in await client.select(PODS.resource, client.namespace, f"metadata.name={name}"):
            found.update(credentials_in(pod["spec"]))
    return frozenset(found)
