"""Manifests of claims to devices, and of the pods that use them."""

from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, DRIVER, slice_manifest
from gpu_spawner.formats.k8s.dra_devices import API

PRODUCT = f"device.attributes['{DRIVER}'].productName"
MEMORY = f"device.capacity['{DRIVER}'].memory"
PROFILE = f"device.attributes['{DRIVER}'].profile"
MIG = "mig.nvidia.com"
_SLICES = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'mig'"
MIG_CLASS = DEVICE_CLASS | {
    "metadata": {"name": MIG},
    "spec": {"selectors": [{"cel": {"expression": _SLICES}}]},
}
# An A100's profiles: their memory, their multiprocessors, how many of its eight memory slices each
# takes, and at which of them it may start.
_A100 = {
    "1g.5gb": ("4864Mi", 14, 1, range(7)),
    "2g.10gb": ("9856Mi", 28, 2, (0, 2, 4)),
    "3g.20gb": ("19968Mi", 42, 4, (0, 4)),
}


def card(name, product, memory, **attributes):
    written = {"type": "gpu", "productName": product, **attributes}
    return {
        "name": name,
        "attributes": {key: {"string": value} for key, value in written.items()},
        "capacity": {"memory": {"value": memory}},
    }


def mig(name, profile):
    return card(name, "NVIDIA A100", _A100[profile][0], type="mig", profile=profile)


def listing(node, *devices, **spec):
    """The ResourceSlice of a node with these devices."""
    made = slice_manifest(node, 0)
    return made | {"spec": made["spec"] | {"devices": list(devices), **spec}}


def dynamic_mig(node, cards=1):
    """The ResourceSlice of A100s that are listed whole, and in each way that they can be cut."""

    def counters(memory, multiprocessors, slices):
        amounts = {"memory": memory, "multiprocessors": multiprocessors}
        amounts |= {f"memory-slice-{index}": 1 for index in slices}
        return {name: {"value": str(amount)} for name, amount in amounts.items()}

    whole, devices, names = counters("40192Mi", 98, range(8)), [], []
    for index in range(cards):
        names.append(name := f"gpu-{index}")
        forms = [(card(name, "NVIDIA A100", "40192Mi"), whole)]
        for profile, (memory, processors, size, starts) in _A100.items():
            for at in starts:
                used = counters(memory, processors, range(at, at + size))
                forms.append((mig(f"{name}-{profile[:2]}-{at}", profile), used))
        for device, used in forms:
            devices.append(device | {"consumesCounters": [{"counterSet": name, "counters": used}]})
    return listing(node, *devices, sharedCounters=[{"name": n, "counters": whole} for n in names])


def allocated(name, pool, *devices):
    results = [{"driver": DRIVER, "pool": pool, "device": device} for device in devices]
    return claim(name, choice()) | {"status": {"allocation": {"devices": {"results": results}}}}


def choice(count=1, *expressions, of=DRIVER, **fields):
    """With a count of None, all that a node has."""
    amount = {"count": count} if count else {"allocationMode": "All"}
    selectors = [{"cel": {"expression": one}} for one in expressions]
    return {"deviceClassName": of, "selectors": selectors, **amount, **fields}


def claim(name, *choices):
    """With several choices, it takes the first that is available."""
    named = [{"name": f"choice-{index}", **one} for index, one in enumerate(choices)]
    request = {"firstAvailable": named} if len(choices) > 1 else {"exactly": choices[0]}
    return {
        "apiVersion": API,
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [{"name": "gpus", **request}]}},
    }


def template(name, *choices):
    made = claim(name, *choices)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def claiming(spec, template="", claim=""):
    """The pod's spec, with its first container using this template or this claim."""
    source = {"resourceClaimTemplateName": template} if template else {"resourceClaimName": claim}
    first, *others = spec["containers"]
    resources = (first.get("resources") or {}) | {"claims": [{"name": "gpus"}]}
    return spec | {
        "containers": [first | {"resources": resources}, *others],
        "resourceClaims": [{"name": "gpus", **source}],
    }


VERSIONED = card("gpu-0", "NVIDIA L4", "23034Mi")
VERSIONED["attributes"] |= {"cudaComputeCapability": {"version": "8.9.0"}, "index": {"int": 0}}
_OWN = f"device.attributes['{DRIVER}']"
# Whether each matches that device.
SELECTORS = {
    f"{MEMORY}.isGreaterThan(quantity('20Gi'))": True,
    f"{MEMORY}.isGreaterThan(quantity('23034Mi'))": False,
    f"!{MEMORY}.isLessThan(quantity('24G'))": True,
    f"quantity('40Gi').compareTo({MEMORY}) == 1": True,
    f"{MEMORY} == quantity('23034Mi')": True,
    f"{MEMORY}.sub(quantity('1Gi')).asInteger() > 24000000000": False,
    f"{_OWN}.cudaComputeCapability.isLessThan(semver('8.10.0'))": True,
    f"{_OWN}.cudaComputeCapability.major() >= 9 || {_OWN}.index in [1, 2]": False,
    f"cel.bind(gpu, {_OWN}, gpu.productName.lowerAscii().matches('^.*l4$'))": True,
    f"['A100', 'H100'].exists(name, {PRODUCT}.contains(name))": False,
    "has(device.attributes['other.io'].model)": False,
    f"{_OWN}.?profile.orValue('none') == 'none'": True,
}
