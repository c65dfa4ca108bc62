"""Tolerations and node affinity. They go on the pod, since Knative rejects them on its parents."""

from collections.abc import Collection
from copy import deepcopy

from gpu_spawner.core.fit.devices import tolerations_for
from gpu_spawner.core.model.gpu_model import NVIDIA
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.formats.k8s.gpu_pod import model_in, tolerate, untolerate
from gpu_spawner.formats.k8s.pod_spec import Toleration
from gpu_spawner.formats.kind import Json, convert

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_WITHOUT_GPUS = {
    "weight": 1,
    "preference": {
        "matchExpressions": [{"key": f"{NVIDIA}.present", "operator": "NotIn", "values": ["true"]}]
    },
}


def place(pod: Json, gpus: Collection[str], had: Collection[str], settings: Settings) -> None:
    """Let it onto the nodes with its `gpus`. With none, steer it away from those that it `had`."""
    for resource in gpus:
        tolerate(pod, tolerations_for(settings, resource, model_in(pod)))
    if not gpus:
        _untolerate(pod, had, settings)
    _prefer(pod, _own_terms(pod) if gpus else [*_own_terms(pod), deepcopy(_WITHOUT_GPUS)])


def carry_over(
    old: Json,
    new: Json,
    had: Collection[str],
    gpus: Collection[str],
    settings: Settings,
    *,
    inherited: list[Json],
    ready: bool,
) -> None:
    """Look after the placement that earlier releases wrote into a runtime or a model.

    Applying an unchanged file overwrites the lists that we added to, and KServe would roll the pods
    for that. So our entries are put back, but only where Knative cannot be objecting to them: the
    author uses the field too, or the model is `ready`. Elsewhere the author may remove them.
    """
    if had and not gpus:
        _untolerate(new, had, settings)
    elif gpus and not had:
        _prefer(new, _own_terms(new))
    elif gpus:
        was, written = old.get("tolerations", []), new.get("tolerations", [])
        ours = {one for name in gpus for one in tolerations_for(settings, name, model_in(new))}
        before, after = (
            [one for one in listed if convert(one, Toleration).read() not in ours]
            for listed in (was, written or inherited)
        )
        if was and (written or ready) and before == after and all(one in was for one in written):
            new["tolerations"] = was
    elif (
        (ready or "affinity" in new)
        and _WITHOUT_GPUS in _terms(old)
        and _WITHOUT_GPUS not in _terms(new)
    ):
        _prefer(new, [*_terms(new), deepcopy(_WITHOUT_GPUS)])


def _untolerate(pod: Json, resources: Collection[str], settings: Settings) -> None:
    untolerate(pod, [one for name in resources for one in tolerations_for(settings, name)])


def _terms(pod: Json) -> list[Json]:
    return list(pod.get("affinity", {}).get("nodeAffinity", {}).get(_PREFERRED, ()))


def _own_terms(pod: Json) -> list[Json]:
    return [term for term in _terms(pod) if term != _WITHOUT_GPUS]


def _prefer(pod: Json, terms: list[Json]) -> None:
    affinity = pod.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    affinity[_PREFERRED] = terms
    for holder, key in (
        (affinity, _PREFERRED),
        (pod["affinity"], "nodeAffinity"),
        (pod, "affinity"),
    ):
        if not holder[key]:
            del holder[key]
