"""Sources: a pod gets its GPUs by a limit from a device plugin, or by a claim from a DRA driver.

No pod can ask for either. So work that is written with a limit has a second flavor, in which a
claim stands in for that limit, and it starts as whichever has room first.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import chain, product

from gpu_spawner.core.fit.dra_inventory import Inventory
from gpu_spawner.core.model.constraints import Placement, Selector
from gpu_spawner.core.model.dra import ClaimUse, DeviceFilter, DeviceRequest
from gpu_spawner.core.model.gpus import MODEL_LABELS
from gpu_spawner.core.model.resources import Resources, is_extended
from gpu_spawner.core.model.workload import GpuClaim, PodSet, Workload
from gpu_spawner.core.quota.ledger import counted_as
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

OUR_TEMPLATE = "(ours)"  # for the one that is made at admission, and named for its content
# Another project's controller may read the limit, as KubeRay does, or drop a claim from its pods.
_KUBERNETES = ("v1", "apps/v1", "batch/v1")


def claim_for(resource: str, count: int, model: str, inventory: Inventory) -> GpuClaim | None:
    """Return the claim that gets the same GPUs as a limit would, if a driver publishes any."""
    if not (found := inventory.request_for(resource, model)):
        return None
    device_class, device = found
    picks_model = bool(model) and device.model == model
    facts = [device.model_key] if picks_model else []
    if resource.startswith("nvidia.com/mig-"):
        facts.append(f"attributes/{device.id[0]}/profile")
    known = tuple((fact, device.facts[fact]) for fact in facts if fact in device.facts)
    return GpuClaim(device_class, count, known, picks_model)


def claim_rules(snapshot: Snapshot) -> Hashable:
    """Return all that `may_claim` and `with_claim` read of a snapshot's devices and quotas."""
    if not _has_claims(snapshot):
        return None
    return snapshot.claims.inventory, snapshot.claims.pool_away, _capped(snapshot)


def _has_claims(snapshot: Snapshot) -> bool:
    claims = snapshot.claims
    return snapshot.chooses_source and bool(claims.inventory.resources or claims.pool_away)


def _capped(snapshot: Snapshot) -> frozenset[tuple[str, str]]:
    """Return each namespace and device that a ResourceQuota limits. It would not count a claim."""
    keys = ((one.namespace, key) for one in snapshot.namespace_quotas for key in one.hard)
    return frozenset((namespace, counted_as(key)) for namespace, key in keys if is_extended(key))


def may_claim(workload: Workload, snapshot: Snapshot) -> bool:
    """Return whether claims could stand in for the limits of all the workload's GPU pods."""
    if not (_has_claims(snapshot) and workload.phase.in_line):
        return False
    request, gpus = workload.request, snapshot.settings.gpus
    plain = {item.key for item in request.items if item.api_version in _KUBERNETES}
    capped = _capped(snapshot) if workload.namespace in snapshot.limited_namespaces else ()

    def suits(pods: PodSet) -> bool:
        resource, *others = gpus(pods.requests)
        # A vendor's other resources, such as HAMi's memory, qualify the limit.
        vendor = f"{resource.partition('/')[0]}/"
        return (
            bool(pods.claimable and pods.count and pods.item in plain)
            and not (others or any(r != resource and r.startswith(vendor) for r in pods.requests))
            and pods.limits[resource] == pods.requests[resource]
            and (workload.namespace, resource) not in capped
        )

    asking = [pods for pods in request.pod_sets if gpus(pods.requests)]
    has_own = any(pods.device_claims for pods in request.pod_sets)
    return bool(asking) and not has_own and all(map(suits, asking))


def with_claim(workload: Workload, snapshot: Snapshot) -> Workload | None:
    """Return a workload that `may_claim` with claims for its limits, if a driver has such GPUs."""
    claims, demand, pod_sets = snapshot.claims, workload.request.demand, []
    for pods in workload.request.pod_sets:
        for resource, count in snapshot.settings.gpus(pods.requests).items():
            claim = claim_for(resource, count, pods.selected_model, claims.inventory)
            # Where the scheduler serves limits from DRA, only the choice of a model needs a claim.
            if claim and (claim.picks_model or resource not in claims.inventory.served_as_limits):
                limit = Resources({resource: count})
                pods, demand = _claiming(pods, claim, limit), demand - limit * pods.count
        pod_sets.append(pods)
    if not any(pods.claim for pods in pod_sets):
        # A driver that is restarting may have them, so the work is to wait and not be refused.
        return workload.with_request(uncounted=claims.pool_away) if claims.pool_away else None
    return claims.counted(workload.with_request(pod_sets=tuple(pod_sets), demand=demand.positive()))


def _claiming(pods: PodSet, claim: GpuClaim, limit: Resources) -> PodSet:
    request = DeviceRequest(claim.device_class, claim.count, DeviceFilter(facts=claim.facts))
    selectors = pods.placement.selectors
    if claim.picks_model:
        # The first is their nodeSelector. A DRA node need not have the label that it names.
        rest = tuple(one for one in selectors[0].terms[0] if one.key not in MODEL_LABELS)
        selectors = (Selector((rest,)), *selectors[1:]) if rest else selectors[1:]
    return replace(
        pods,
        requests=(pods.requests - limit).positive(),
        limits=(pods.limits - limit).positive(),
        placement=replace(pods.placement, selectors=selectors),
        device_claims=(ClaimUse(template=OUR_TEMPLATE, requests=((request,),)),),
        claim=claim,
        as_written=pods,
    )


def without_claim(workload: Workload) -> Workload:
    """Return the workload with its limits, as it is when it goes back to the line."""
    pod_sets = tuple(pods.as_written or pods for pods in workload.request.pod_sets)
    return workload.with_request(pod_sets=pod_sets)


def from_either(by_limit: Iterable[PodSet], by_claim: Iterable[PodSet]) -> tuple[PodSet, ...]:
    """Return resolved pods that fit wherever one of these two forms of them does."""
    return tuple(
        replace(one, placement=_either(one.placement, other.placement))
        for one, other in zip(by_limit, by_claim, strict=True)
    )


def _either(one: Placement, other: Placement) -> Placement:
    shared = [selector for selector in one.selectors if selector in other.selectors]
    own = [[s.terms for s in each.selectors if s not in shared] for each in (one, other)]
    terms = tuple(tuple(chain(*mix)) for selectors in own for mix in product(*selectors))
    return replace(
        one,
        selectors=(*shared, Selector(terms)) if all(own) else tuple(shared),
        tolerations=tuple(dict.fromkeys((*one.tolerations, *other.tolerations))),
    )
