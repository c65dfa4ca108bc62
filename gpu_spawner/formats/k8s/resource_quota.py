"""ResourceQuotas."""

import msgspec

from gpu_spawner.core.model.resources import Resources, is_extended
from gpu_spawner.core.quota.namespace_quota import NamespaceQuota, counted_as
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Quantities, Resource, amounts


class _Spec(Fields):
    hard: Quantities = {}
    scopes: list[str] = []
    scope_selector: Json = {}


class _Status(Fields):
    used: Quantities = {}


class _ResourceQuota(Object):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def _read(quota: _ResourceQuota) -> NamespaceQuota | None:
    # A scoped quota may not cover the pod. If it does, the API server says so at creation.
    if quota.spec.scopes or quota.spec.scope_selector:
        return None
    hard, used = _by_key(quota.spec.hard, "spec.hard"), _by_key(quota.status.used, "status.used")
    return NamespaceQuota(quota.metadata.namespace or "default", quota.metadata.name, hard, used)


def _by_key(quantities: Quantities, where: str) -> Resources:
    found = {}
    for key, quantity in quantities.items():
        resource = counted_as(key).removeprefix("limits.")
        # Kubernetes accepts other keys for a device, but enforces only this one.
        if key.startswith("requests.") or not is_extended(resource):
            found[key] = amounts({resource: quantity}, where)[resource]
    return Resources(found)


RESOURCE_QUOTAS = Kind(Resource("v1", "ResourceQuota", "resourcequotas"), _ResourceQuota, _read)
