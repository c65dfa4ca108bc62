"""Manifests of claims to devices, and of the pods that use them."""

from gpu_spawner.demo.stand_ins.nodes import DRIVER
from gpu_spawner.formats.k8s.dra_devices import API

PRODUCT = f"device.attributes['{DRIVER}'].productName"
MEMORY = f"device.capacity['{DRIVER}'].memory"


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
