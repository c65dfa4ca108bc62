"""GPU models, the models that would do for a request, and how to read both from a node's labels."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache

from gpu_spawner.core.model.dra import MEMORY_LABEL, MODEL_LABEL
from gpu_spawner.core.model.gpu_catalog import (
    AMD_MODES,
    AMD_PARTITIONS,
    FALLBACK_LABELS,
    GIB,
    GKE_CLIENTS,
    GKE_PARTITION,
    GKE_STRATEGY,
    INSTANCE_TYPE,
    MEMORY_UNITS,
    product_in,
    size_named,
    size_sold,
)
from gpu_spawner.core.model.gpu_catalog import MODEL_LABELS as MODEL_LABELS
from gpu_spawner.core.model.resources import Resources, is_extended

NVIDIA = "nvidia.com/gpu"
_AMD = "amd.com/gpu"

_KNOWN_GPUS = (
    "nvidia.com/gpu",
    "nvidia.com/mig-",
    "amd.com/gpu",
    "amd.com/cpx_",
    "amd.com/dpx_",
    "amd.com/qpx_",
    "amd.com/spx_",
    "amd.com/tpx_",
    "gpu.intel.com/i915",
    "gpu.intel.com/xe",
    "intel.com/gpu",
    "habana.ai/gaudi",
)

# Device plugins advertise these beside their GPUs, under the same prefixes.
_NOT_GPUS = ("_monitoring", "gpumem", "gpucores", "gpumem-percentage")

# More than any machine has, and few enough to list.
MOST_GPUS = 1024

# What "autodetect" offers when there may be nodes that we cannot see.
LARGEST_USUAL_NODE = 8

# MODEL_LABEL is on no real node. We work it out from a DRA driver's devices.
NODE_LABELS = tuple(label for label in MODEL_LABELS if label != MODEL_LABEL)
# Nor are these, which have a resource's name after them. We add them as we read a node.
SHARED_LABEL = "gpu-spawner/shared/"  # it lists more of the resource than it has cards
SIZE_LABEL = "gpu-spawner/size/"  # MiB

_PROFILE = re.compile(r"(?:\d+c\.)?\d+g\.(\d+)gb.*")
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d+)?)(?:([MG])i?B?)?", re.IGNORECASE)
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "habana": "Habana"}
_KINDS_REMEMBERED = 1024


@dataclass(frozen=True, slots=True, order=True)
class GpuModel:
    """One kind of GPU, as a person would choose among them."""

    resource: str = NVIDIA
    name: str = ""
    label: str = ""  # the node label that gives `name`
    shared: bool = False
    memory: int = 0  # MiB, or 0 if the nodes do not say. A card has the size that it is sold as
    slice: str = ""  # its MIG profile, such as 1g.5gb, or AMD's partition, such as cpx_nps4
    own_memory: bool = True  # False where all who share the card use the same memory
    # Only NVIDIA's feature discovery renames a card that is shared or partitioned. Elsewhere these
    # labels of its nodes tell.
    variant: tuple[tuple[str, str], ...] = ()
    instance_type: str = field(default="", compare=False)  # if that is what gives `name`

    @property
    def id(self) -> str:
        """The name by which the option `gpu_model` asks for this model."""
        if not (self.name or self.variant):
            return self.resource
        name = "-".join(filter(None, (self.name, *(value for _, value in self.variant))))
        return name if self.name and self.resource == NVIDIA else f"{self.resource}:{name}"

    @property
    def names(self) -> set[str]:
        """Its ids in lower case. Another vendor's card may be named without its resource."""
        bare = self.name if self.name and not self.resource.startswith("nvidia.com/") else self.id
        return {self.id.lower(), bare.lower()}

    @property
    def whole(self) -> bool:
        """Whether a pod gets a card to itself, and not a share or a slice of one."""
        return not (self.shared or self.slice)

    @property
    def title(self) -> str:
        vendor = vendor_of(self.resource)
        title = re.sub("[-_]", " ", self.name.removesuffix("-SHARED").partition("-MIG-")[0])
        if not title:
            title = f"{vendor} GPU" if vendor else self.resource
        if self.slice:
            title += f" slice {self.slice}"
        return f"{title} (shared)" if self.shared else title


@dataclass(frozen=True, slots=True)
class GpuNeed:
    """Which GPUs would do for a request. All its parts must hold, and an empty one allows any."""

    models: tuple[str, ...] = ()  # any of these, by id
    memory: int = 0  # the least MiB of each GPU
    # A request is held to these two when it is admitted, so that it uses the quota it is charged.
    only: str = ""
    never: tuple[str, ...] = ()
    whole: bool = False  # no share or slice will do, unless `models` has its very id

    def __bool__(self) -> bool:
        return bool(self.models or self.memory or self.only or self.never or self.whole)

    def met_by(self, model: GpuModel) -> bool:
        return self.is_enough(model) and self.allows(model.names)

    def met_on(self, labels: Mapping[str, str], resource: str) -> bool:
        model, names = _read(facts_of(labels, resource), resource)
        return self.is_enough(model) and self.allows(names)

    def allows(self, names: Set[str]) -> bool:
        """Return whether a GPU that goes by these names, in lower case, would do."""
        return (
            (not self.models or any(model.lower() in names for model in self.models))
            and (not self.only or self.only.lower() in names)
            and not any(model.lower() in names for model in self.never)
        )

    def is_enough(self, model: GpuModel) -> bool:
        """Return whether there is enough of this GPU, whatever its name."""
        if self.whole and not model.whole and model.id.lower() not in map(str.lower, self.models):
            return False
        # A driver keeps some memory for itself, so a slice of 5 GB shows 4,864 MiB.
        nominal = max(model.memory, round(model.memory / GIB) * GIB)
        return not self.memory or (model.own_memory and nominal >= self.memory)


ANY_GPU = GpuNeed()


def is_known_gpu(resource: str) -> bool:
    return resource.startswith(_KNOWN_GPUS) and not resource.endswith(_NOT_GPUS)


def vendor_of(name: str) -> str:
    return next((vendor for key, vendor in _VENDORS.items() if key in name.lower()), "")


def model_on(labels: Mapping[str, str], resource: str) -> GpuModel:
    """Return the model that a node with these labels supplies as `resource`."""
    return _read(facts_of(labels, resource), resource)[0]


def names_on(labels: Mapping[str, str], resource: str) -> set[str]:
    """Return all that a node's GPUs go by, in lower case. A cloud and a driver each name a card."""
    return set(_read(facts_of(labels, resource), resource)[1])


def facts_of(labels: Mapping[str, str], resource: str) -> tuple[str | None, ...]:
    """Return all that is read of a node's labels. Nodes with equal facts have the same GPUs."""
    return tuple(map(labels.get, labels_read(resource)))


@lru_cache(_KINDS_REMEMBERED)
def labels_read(resource: str) -> tuple[str, ...]:
    """Return the labels that describe a resource. Those that tell most about it come first."""
    features = ("product", "sharing-strategy", "replicas", "memory")
    shared = (*MODEL_LABELS, *MEMORY_UNITS, *FALLBACK_LABELS, GKE_CLIENTS)
    keys = (
        *(GKE_PARTITION, GKE_STRATEGY, *AMD_PARTITIONS),
        *(f"{resource.removesuffix('.shared')}.{name}" for name in features),
        *(*shared, SHARED_LABEL + resource, SIZE_LABEL + resource),
    )
    return tuple(key for key in dict.fromkeys(keys) if _could_describe(key, resource))


@lru_cache(_KINDS_REMEMBERED)
def _read(facts: tuple[str | None, ...], resource: str) -> tuple[GpuModel, frozenset[str]]:
    """Return a model and all its names. Many nodes are alike, and each is asked about often."""
    labels = {key: value for key, value in zip(labels_read(resource), facts, strict=True) if value}
    cards = _cards_named(labels, resource)
    label, name = next(iter(cards.items()), ("", ""))
    shared, parts = is_shared(labels, resource), _memory_parts(labels, resource)
    keys = (GKE_PARTITION, GKE_STRATEGY) if resource == NVIDIA else ()
    plain = GpuModel(resource, variant=tuple((key, labels[key]) for key in keys if key in labels))
    part = _slice_on(labels, resource)
    marks = [(key, part) for key in AMD_PARTITIONS if resource == _AMD and part and key in labels]
    marks += ((key, "shared") for key in labels if key == SHARED_LABEL + resource)
    model = GpuModel(
        resource,
        name,
        label,
        shared,
        memory=_memory_on(labels, resource, cards, part) // parts,
        slice=part,
        own_memory=parts > 1 or not shared,
        variant=(*plain.variant, *marks[:1]),
        instance_type=labels[label] if label == INSTANCE_TYPE else "",
    )
    # An instance type's name for a card is the one that feature discovery keeps for whole ones.
    others = (card for key, card in cards.items() if key != INSTANCE_TYPE or model.whole)
    names = model.names.union(*(replace(model, name=card).names for card in others))
    # It also answers to the ids that `MODEL_LABELS` alone give it, which choices and quotas hold.
    stored = [replace(plain, name=cards[key]) for key in MODEL_LABELS if key in cards]
    return model, frozenset(names.union(*(one.names for one in stored or [GpuModel(resource)])))


def _cards_named(labels: Mapping[str, str], resource: str) -> dict[str, str]:
    """Return the name that each label gives the card, the most exact first."""
    cards = {key: labels[key] for key in (*MODEL_LABELS, *FALLBACK_LABELS) if key in labels}
    machine = product_in(labels.get(INSTANCE_TYPE, ""))
    if not (machine and _could_describe(machine.name, resource)):
        return {key: name for key, name in cards.items() if key != INSTANCE_TYPE}
    label, name = next(iter(cards.items()))
    # A cloud may have one name for two sizes of a card, or for a card and a fraction of it.
    is_clouds = label != MODEL_LABEL and not vendor_of(label)
    is_vague = is_clouds and size_named(name) not in (0, machine.gigabytes * GIB)
    return ({INSTANCE_TYPE: ""} if is_vague else {}) | cards | {INSTANCE_TYPE: machine.name}


def _could_describe(text: str, resource: str) -> bool:
    """Return False for another vendor's label or card, as beside a CPU's built-in graphics."""
    vendor = "NVIDIA" if text.startswith("Tesla") else vendor_of(text)
    return vendor in ("", vendor_of(resource)) or not vendor_of(resource)


def _memory_on(
    labels: Mapping[str, str], resource: str, cards: Mapping[str, str], part: str
) -> int:
    """Return the MiB of a card or a slice. `cards` has the name that each label gives the card."""
    if profile := _PROFILE.fullmatch(part):
        named = int(profile[1]) * GIB
        real = _mebibytes(feature(labels, resource, "memory") or labels.get(MEMORY_LABEL, ""), 1)
        # A label above the name is the whole card's. Within 2%, the rest is the driver's own.
        return real if 0 < real < 0.98 * named else named
    sizes = {key: size_named(card) for key, card in cards.items()}
    stated = (
        sizes.get(key) if key == INSTANCE_TYPE else _mebibytes(labels.get(key, ""), unit)
        for key, unit in ({SIZE_LABEL + resource: 1} | MEMORY_UNITS).items()
    )
    reported, named = next(filter(None, stated), 0), next(filter(None, sizes.values()), 0)
    if part:
        # AMD's labeller gives a partition's own memory, unless it ran before the card was cut.
        is_own = reported and not 0 < named <= reported
        return reported if is_own else named // AMD_MODES[part[:3]]
    is_divided = reported and _memory_parts(labels, resource) > 1
    return reported if is_divided else size_sold(reported, named)


def _mebibytes(written: str, unit: int) -> int:
    """Read an amount such as 23034, 16G or 23028MiB. A card's GB are binary, however spelt."""
    if not (amount := _AMOUNT.fullmatch(written)):
        return 0
    return int(float(amount[1]) * {"": unit, "M": 1, "G": GIB}[(amount[2] or "").upper()])


def is_shared(labels: Mapping[str, str], resource: str) -> bool:
    return (
        resource.endswith(".shared")
        or feature(labels, resource, "product").endswith("-SHARED")
        or feature(labels, resource, "sharing-strategy") not in ("", "none")
        or feature(labels, resource, "replicas") not in ("", "0", "1")
        or (resource == NVIDIA and GKE_STRATEGY in labels)
        or SHARED_LABEL + resource in labels
    )


def allows_one_share(labels: Mapping[str, str], resource: str) -> bool:
    """Return whether the device plugin is sure to reject a container that asks for several.

    NVIDIA's time slicing and GKE's MPS may do so too, but no label says whether they will.
    """
    return feature(labels, resource, "sharing-strategy") == "mps" or (
        resource == NVIDIA and labels.get(GKE_STRATEGY) == "time-sharing"
    )


def withdrawn(capacity: Resources, labels: Mapping[str, str]) -> dict[str, int | None]:
    """Return how many of each device a node is expected to report again, or None if unknown.

    While a kubelet registers again, or a device plugin is away for a driver upgrade, the node keeps
    the resource's name with a capacity of 0. It also keeps the name for good after its GPUs are
    partitioned or renamed, so a 0 alone does not mean that they will be back.
    """
    zeroed = [name for name, amount in capacity.items() if not amount and is_extended(name)]
    if not zeroed:
        return {}
    counts = {name: _labelled_count(labels, name) for name in zeroed}
    serving = {_domain(name) for name in capacity.positive() if is_known_gpu(name)}
    labelled = {_domain(name) for name, count in counts.items() if count is not None}
    return {
        name: count
        for name, count in counts.items()
        if _domain(name) not in serving
        and feature(labels, name, "present") != "false"
        and (count or _domain(name) not in labelled)
    }


def feature(labels: Mapping[str, str], resource: str, name: str) -> str:
    """Return what NVIDIA's feature discovery says of a resource, such as its `count`."""
    return labels.get(f"{resource.removesuffix('.shared')}.{name}", "")


def _memory_parts(labels: Mapping[str, str], resource: str) -> int:
    """Return into how many parts a GPU's memory is cut. MPS divides it; time slicing does not."""
    parts = ""
    if feature(labels, resource, "sharing-strategy") == "mps":
        parts = feature(labels, resource, "replicas")
    elif labels.get(GKE_STRATEGY) == "mps":
        parts = labels.get(GKE_CLIENTS, "")
    return max(1, int(parts)) if parts.isdecimal() else 1


def _slice_on(labels: Mapping[str, str], resource: str) -> str:
    """Return the MIG profile or AMD's partition.

    Either vendor's strategy `mixed` has it in the resource's name, and `single` in a label.
    """
    resource = resource.removesuffix(".shared")
    written = resource.partition("/")[2].removeprefix("mig-")
    if resource == NVIDIA:
        product = feature(labels, resource, "product").removesuffix("-SHARED")
        written = labels.get(GKE_PARTITION) or product.partition("-MIG-")[2]
    elif resource == _AMD:
        written = next(filter(None, map(labels.get, AMD_PARTITIONS)), "")
    return written if _PROFILE.fullmatch(written) or written.split("_")[0] in AMD_MODES else ""


def _labelled_count(labels: Mapping[str, str], resource: str) -> int | None:
    """Return the count that the labels give. A card that is cut into MIG slices has 0 replicas."""
    count = feature(labels, resource, "count")
    replicas = feature(labels, resource, "replicas") or "1"
    return int(count) * int(replicas) if count.isdecimal() and replicas.isdecimal() else None


def _domain(resource: str) -> str:
    return resource.partition("/")[0]
