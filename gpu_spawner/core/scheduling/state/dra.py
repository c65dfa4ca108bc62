"""Dynamic Resource Allocation: ResourceClaims looked up, so that their GPUs count as any other."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter

from gpu_spawner.core.fit.dra_inventory import KNOWN_CLASSES, NO_NEED, Inventory, Need
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.constraints import NODE_NAME, DeviceChoice, Placement, Selector
from gpu_spawner.core.model.dra import ANY_KIND, UNMATCHED, Claim, ClaimUse, DeviceKind
from gpu_spawner.core.model.resources import NOTHING, Resources, total
from gpu_spawner.core.model.workload import Phase, PodSet, Workload, demand_of

Key = tuple[str, str]  # namespace, name

# kube-scheduler preempts no pod for the sake of its devices.
_NEVER_PREEMPTED = 2**31


@dataclass(frozen=True, slots=True)
class ResolvedClaims:
    """The pods and workloads that use ResourceClaims, by key, with those devices counted in."""

    pods: Mapping[str, Pod] = field(default_factory=dict)
    workloads: Mapping[str, Workload] = field(default_factory=dict)
    payers: Mapping[Key, Workload] = field(default_factory=dict)  # of claims that are used by name


@dataclass(frozen=True)
class ResourceClaims:
    """A cluster's ResourceClaims and their templates, and the devices that can meet them."""

    inventory: Inventory = field(default_factory=Inventory)
    claims: Mapping[Key, Claim] = field(default_factory=dict)
    templates: Mapping[Key, Claim] = field(default_factory=dict)
    unreadable: str = ""  # why none can be looked up
    supported: bool = True  # before Kubernetes 1.34 they are not, and are left to the scheduler
    silent_node: str = ""  # one that is labelled as having GPUs, and offers none
    may_grow: bool = False  # an autoscaler has a pool of GPUs at zero, whose devices nobody lists

    def need(self, namespace: str, uses: Iterable[ClaimUse]) -> Need:
        """Return what one pod with these claims is charged, if it shares them with no other."""
        return sum((self._need(namespace, use) for use in uses), NO_NEED)

    def counted(self, workload: Workload, payers: Mapping[Key, Workload] | None = None) -> Workload:
        """Return the workload with its claims' devices in its requests and its demand.

        `payers` has the one workload that is charged for each claim that is used by name.
        """
        if not workload.has_claims_to_count:
            return workload
        namespace, pod_sets = workload.namespace, workload.request.pod_sets
        sharers: Counter[ClaimUse] = Counter()
        for pods in pod_sets:
            sharers.update({use: pods.count for use in pods.device_claims if use.shared})
        charge = NO_NEED
        for use in sharers:
            payer = (payers or {}).get((namespace, use.claim), workload)
            if payer.key == workload.key:
                charge += self._need(namespace, use)
            elif payer.phase.in_line:
                why = f'{payer.title} also uses ResourceClaim "{use.claim}", and must start first.'
                charge += Need(uncounted=why)
        declared = NOTHING
        for pods in pod_sets:
            own = self.need(namespace, (use for use in pods.device_claims if not use.shared))
            charge += replace(own, amounts=own.amounts * (pods.count + pods.growth))
            if pods.device_claims:
                declared += (pods.requests - pods.limits).positive() * pods.count
        # GPUs that custompodresources declares are the claimed ones, and not more beside them.
        added = (self._possible(charge, workload) - declared).positive()
        demand, uncounted = workload.request.demand, ""
        if workload.phase.in_line:
            demand = demand + added
            uncounted = charge.uncounted or (self.pool_away if charge.unmet else "")
        else:
            # A pod that could have had any of several resources keeps only what it was given.
            if workload.exists and charge.surplus:
                added = self._given(namespace, pod_sets[0].device_claims) or added
                demand = Resources({r: n for r, n in demand.items() if r not in charge.amounts})
            demand = demand.at_least(demand_of(pod_sets) + added)
        # A pod that exists has named its template for good.
        is_open = workload.phase.in_line and not workload.exists
        counted = tuple(self._pod_set(namespace, pods, sharers, is_open) for pods in pod_sets)
        workload = workload.with_request(pod_sets=counted, demand=demand, uncounted=uncounted)
        return workload.within_promotion()

    def resolve(self, pods: Sequence[Pod], workloads: Sequence[Workload]) -> ResolvedClaims:
        claiming = [w for w in workloads if any(one.device_claims for one in w.request.pod_sets)]
        payers: dict[Key, Workload] = {}
        for workload in sorted(claiming, key=_admitted_first):
            if workload.phase is not Phase.ENDED and not workload.request.fault:
                uses = (use for one in workload.request.pod_sets for use in one.device_claims)
                for use in filter(attrgetter("shared"), uses):
                    payers.setdefault((workload.namespace, use.claim), workload)
        return ResolvedClaims(
            {pod.key: pod for pod in self._pods([p for p in pods if p.device_claims], payers)},
            {one.key: self.counted(one, payers) for one in claiming},
            payers,
        )

    def _possible(self, charge: Need, workload: Workload) -> Resources:
        """Return the amounts, but where any of several resources will do, only what there is.

        A pod that exists cannot be held to one, and will get one of those that are free.
        """
        if not (charge.surplus and charge.kinds):
            return charge.amounts
        listed = self.inventory.listed
        most = Resources({r: min(n, listed[r] or n) for r, n in charge.amounts.items()})
        free = Resources({r: min(n, self._free[r]) for r, n in most.items()}).positive()
        is_enough = sum(free.values()) >= sum(charge.devices.values())
        return free if workload.exists and is_enough else most

    def _given(self, namespace: str, uses: Iterable[ClaimUse]) -> Resources:
        held = total(self._held(namespace, use.claim)[1] for use in uses)
        return Resources({name: held[name] for name in held.keys() & self.inventory.resources})

    @cached_property
    def _free(self) -> Resources:
        return self.inventory.listed - total(self._held(*key)[1] for key in self.claims)

    @cached_property
    def _overlaps(self) -> dict[Key, Resources]:
        claims = self.claims if self.inventory.has_counters else {}
        return self.inventory.overlaps({key: claims[key].allocated for key in sorted(claims)})

    @cached_property
    def pool_away(self) -> str:
        """The message for a pool whose devices are allocated, but that has no slice now.

        A kubelet deletes the slices of a driver that restarts, but claims stay allocated.
        """
        in_use = {device[:2] for claim in self.claims.values() for device in claim.allocated}
        for driver, pool in sorted(in_use - self.inventory.pools):
            if driver in KNOWN_CLASSES:
                return f'pool "{pool}" has no ResourceSlice just now. Check its driver, {driver}.'
        silent = f'node "{self.silent_node}" has GPUs but no ResourceSlice. Check its DRA driver.'
        return silent if self.silent_node else ""

    def _need(self, namespace: str, use: ClaimUse, kind: DeviceKind = ANY_KIND) -> Need:
        if not self.supported:
            return NO_NEED
        if self.unreadable:
            return Need(uncounted=self.unreadable)
        # A pod's own claim outranks its template, which may have been replaced since.
        found = self.claims.get((namespace, use.claim))
        found = found or self.templates.get((namespace, use.template))
        requests = found.requests if found and use.requests is None else use.requests
        if requests is None:
            what = "ResourceClaimTemplate" if use.template else "ResourceClaim"
            name = use.template or use.claim
            return Need(uncounted=f"{what} {namespace}/{name} does not exist. Create it.")
        # Only a template can be replaced by a narrower one.
        narrowing = (kind, use.template) if use.template and kind.resource else ()
        need = self.inventory.need(requests, *narrowing)
        if self.may_grow and any(one.terms[0][0].key == UNMATCHED for one in need.selectors):
            return Need(need.amounts, unsure=True)
        return need

    def _held(self, namespace: str, name: str) -> tuple[str, Resources]:
        """Return the node and the devices that an allocated claim holds."""
        claim = self.claims.get((namespace, name))
        return self.inventory.held(claim.allocated) if claim and claim.allocated else ("", NOTHING)

    def _pod_set(
        self, namespace: str, pods: PodSet, sharers: Counter[ClaimUse], is_open: bool
    ) -> PodSet:
        if not pods.device_claims:
            return pods

        def with_devices(kind: DeviceKind) -> tuple[Need, Resources]:
            needs = (self._room_for(namespace, use, sharers, kind) for use in pods.device_claims)
            need = sum(needs, NO_NEED)
            limited = Resources({name: pods.limits[name] for name in need.amounts})
            return need, pods.requests.at_least(limited + need.amounts) + need.room

        need, requests = with_devices(ANY_KIND)
        choices = []
        for kind in need.kinds if is_open and pods.takes_affinity else ():
            held, asked = with_devices(kind)
            if held.narrowed:
                how = held.selectors, held.narrowed, held.unsure
                choices.append(DeviceChoice(kind, held.amounts, asked - requests, *how))
        return replace(
            pods,
            requests=requests,
            placement=_placed(pods.placement, need, tuple(choices)),
            claimed=need.amounts,
            room_unseen=need.unsure,
        )

    def _room_for(
        self, namespace: str, use: ClaimUse, sharers: Counter[ClaimUse], kind: DeviceKind
    ) -> Need:
        if use.shared and (node := self._held(namespace, use.claim)[0]):
            return Need(selectors=(Selector.of_labels({NODE_NAME: node}),))
        need = self._need(namespace, use, kind)
        # Pods that share a claim must all be on one node, which is more than `Room` can say.
        return Need(unsure=bool(need.amounts)) if sharers[use] > 1 else need

    def _pods(self, pods: list[Pod], payers: Mapping[Key, Workload]) -> Iterator[Pod]:
        """Yield pods that count each claim once: in a pod of the queue's, or in a stand-in."""

        def pays_first(pod: Pod) -> tuple[bool, bool, str]:
            theirs = (payers.get((pod.namespace, use.claim)) for use in pod.device_claims)
            return not any(one and one.key == pod.owner for one in theirs), not pod.node, pod.name

        charged: set[Key] = set()
        in_a_pod: set[Key] = set()
        for pod in sorted(pods, key=pays_first):
            need, overlaps = NO_NEED, NOTHING
            for use in () if pod.finished else pod.device_claims:
                key = pod.namespace, use.claim
                if pod.member and not (use.claim and key in charged):
                    charged.add(key)
                    held = self._held(*key)[1]
                    need += Need(held) if held else self._unallocated(pod.namespace, use)
                    if pod.node or not use.shared:
                        in_a_pod.add(key)
                        overlaps += self._overlaps.get(key, NOTHING)
                elif pod.placement and not pod.member and not self._held(*key)[1]:
                    need += self._need(pod.namespace, use)
            if need.amounts:
                placement = pod.placement and _placed(pod.placement, need)
                requests = pod.requests + need.amounts + need.room
                pod = replace(pod, requests=requests, placement=placement, overlaps=overlaps)
            yield pod
        for key in self.claims.keys() - in_a_pod:
            node, held = self._held(*key)
            overlaps = self._overlaps.get(key, NOTHING)
            if held or overlaps:
                name, priority = f"resourceclaim/{key[1]}", _NEVER_PREEMPTED
                yield Pod(key[0], name, held, node, priority=priority, overlaps=overlaps)

    def _unallocated(self, namespace: str, use: ClaimUse) -> Need:
        """Return what a pod of the queue's holds until its claim has devices.

        If any of several resources will do, its workload's charge stands for it.
        """
        need = self._need(namespace, use)
        return NO_NEED if need.surplus else need


def device_kinds(workload: Workload) -> list[DeviceKind]:
    """Return the kinds of device that a workload's claims could be held to, and "any", or none."""
    pod_sets = workload.request.pod_sets
    kinds = list(dict.fromkeys(one.kind for pods in pod_sets for one in pods.placement.choices))
    if not kinds:
        return []
    # Of flavors that are as good as each other, the first is taken.
    return [ANY_KIND, *kinds] if any(pods.room_unseen for pods in pod_sets) else [*kinds, ANY_KIND]


def held_to(workload: Workload, kind: DeviceKind) -> Workload:
    """Return the workload with its claims held to one kind of device, and charged for that."""
    before = workload.request.pod_sets
    after = tuple(_held_to(pods, kind) for pods in before)
    demand = workload.request.demand
    if kind != ANY_KIND:
        demand = (demand - _claimed(before)).positive() + _claimed(after)
        asked = demand_of(after)
        demand = demand.at_least(Resources({r: asked[r] for r in _claimed(before) if asked[r]}))
    return workload.with_request(pod_sets=after, demand=demand)


def _held_to(pods: PodSet, kind: DeviceKind) -> PodSet:
    placement = replace(pods.placement, choices=())
    if not (choice := next((one for one in pods.placement.choices if one.kind == kind), None)):
        return replace(pods, placement=placement)
    selectors = tuple(dict.fromkeys((*placement.selectors, *choice.selectors)))
    return replace(
        pods,
        requests=(pods.requests + choice.change).positive(),
        placement=replace(placement, selectors=selectors, narrowed=choice.narrowed),
        claimed=choice.claimed,
        room_unseen=choice.room_unseen,
    )


def _claimed(pod_sets: Iterable[PodSet]) -> Resources:
    return total(pods.claimed * (pods.count + pods.growth) for pods in pod_sets if pods.claimed)


def with_own_claims(
    workload: Workload, claims: Mapping[str, Claim], templates: Mapping[str, Claim]
) -> Workload:
    """Return the workload with the claims and templates that will be created for it, by name."""

    def filled(use: ClaimUse) -> ClaimUse:
        own = templates.get(use.template) if use.template else claims.get(use.claim)
        return replace(use, requests=own.requests) if own else use

    if not (claims or templates):
        return workload
    pod_sets = (
        replace(pods, device_claims=tuple(map(filled, pods.device_claims)))
        for pods in workload.request.pod_sets
    )
    return workload.with_request(pod_sets=tuple(pod_sets))


def _placed(placement: Placement, need: Need, choices: tuple[DeviceChoice, ...] = ()) -> Placement:
    return replace(placement, selectors=(*placement.selectors, *need.selectors), choices=choices)


def _admitted_first(workload: Workload) -> tuple[bool, float, object]:
    return workload.phase.in_line, workload.admission.admitted_at, workload.rank
