"""Giving a pod its GPUs through a claim, for the nodes on which a limit would get it none."""

import json
from dataclasses import dataclass
from hashlib import sha256

from gpu_spawner.core.fit.inventory import Inventory
from gpu_spawner.core.model.device import MODEL_LABEL
from gpu_spawner.core.model.gpu_model import MODEL_LABELS
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.claims import with_own_claims
from gpu_spawner.formats.k8s.device_class import API
from gpu_spawner.formats.k8s.device_selector import write_equality
from gpu_spawner.formats.k8s.gpu_pod import containers, gpus_of, model_in, set_gpus
from gpu_spawner.formats.k8s.resource_claim import CLAIM_TEMPLATES
from gpu_spawner.formats.kind import Json

_NAME = "gpu-spawner"


@dataclass(frozen=True, slots=True)
class Way:
    """One way for a pod to get the GPUs that its limits ask for. With no template, as limits."""

    template: Json | None = None
    picks_model: bool = False  # the template does, so the pod need not select a node for it

    def give(self, spec: Json, settings: Settings) -> None:
        if not self.template:
            return
        for container in containers(spec):
            if gpus_of(container, settings):
                set_gpus(container, {}, settings)
                resources = container["resources"]
                resources["claims"] = [*(resources.get("claims") or ()), {"name": _NAME}]
        ours = {"name": _NAME, "resourceClaimTemplateName": self.template["metadata"]["name"]}
        spec["resourceClaims"] = [*(spec.get("resourceClaims") or ()), ours]
        if self.picks_model:
            selector = spec["nodeSelector"]
            spec["nodeSelector"] = {k: v for k, v in selector.items() if k not in MODEL_LABELS}

    def foreseen(self, workload: Workload) -> Workload:
        """The workload of such a pod, to be judged before the template exists."""
        made = [CLAIM_TEMPLATES.from_json(self.template)] if self.template else []
        return with_own_claims(workload, {}, {template.name: template for template in made})


def ways_to_give(spec: Json, settings: Settings, inventory: Inventory) -> list[Way]:
    """As limits first, and then as a claim if some node gives these GPUs so."""
    asked = [pair for one in containers(spec) for pair in gpus_of(one, settings).items()]
    model = model_in(spec)
    found = inventory.request_for(asked[0][0], model) if len(asked) == 1 else None
    if not found:
        return [Way()]
    (resource, count), (device_class, device) = asked[0], found
    picks_model = bool(model) and device.model == model
    facts = [device.model_key] if picks_model else []
    if resource.startswith("nvidia.com/mig-"):
        facts.append(f"attributes/{device.id[0]}/profile")
    tests = [write_equality(fact, device.facts[fact]) for fact in facts if fact in device.facts]
    claim = Way(_template(device_class, count, tests), picks_model)
    # No node really has that label, so limits with it would never be scheduled.
    return [claim] if MODEL_LABEL in (spec.get("nodeSelector") or ()) else [Way(), claim]


def _template(device_class: str, count: int, expressions: list[str]) -> Json:
    """It is named for its content, so all the pods in a namespace that ask alike share one."""
    exactly = {
        "deviceClassName": device_class,
        "count": count,
        "selectors": [{"cel": {"expression": expression}} for expression in expressions],
    }
    digest = sha256(json.dumps(exactly).encode()).hexdigest()[:10]
    return {
        "apiVersion": API,
        "kind": CLAIM_TEMPLATES.resource.kind,
        "metadata": {"name": f"{_NAME}-{count}-{digest}"},
        "spec": {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}},
    }
