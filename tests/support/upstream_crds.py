"""Our CRDs and upstream's, and changing which of them a cluster has."""

from functools import cache

import yaml

from gpu_spawner.formats.appwrapper import crds
from tests.support import minimal_crds
from tests.support.sweep import discover
from tests.support.waiting import eventually

OURS = "ours"
KUEUE = "kueue-0.19"
APPWRAPPER = "appwrapper-1.2"
MCAD_2023 = "mcad-2023"
MCAD_1_40 = "mcad-1.40"
OURS_AND_KUEUE = (OURS, KUEUE, APPWRAPPER)
STAND_INS = {
    KUEUE: minimal_crds.KUEUE,
    APPWRAPPER: minimal_crds.APPWRAPPER,
    MCAD_2023: minimal_crds.MCAD_2023,
    MCAD_1_40: minimal_crds.MCAD_1_40,
}

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def load(shared, sets):
    """With `shared` of None, our minimal CRDs stand in for upstream's."""
    return [crd for name in sets for crd in _set(shared, name)]


@cache
def _set(shared, name):
    if name == OURS:
        return list(crds.manifests())
    if shared is None:
        return STAND_INS[name]
    files = sorted((shared / "crds" / name).glob("*.yaml"))
    return [_undescribed(yaml.load(file.read_text(), yaml.CSafeLoader)) for file in files]


def _undescribed(part):
    """Descriptions validate nothing, but are most of what the API server would have to parse."""
    if isinstance(part, list):
        return list(map(_undescribed, part))
    if not isinstance(part, dict):
        return part
    is_prose = isinstance(part.get("description"), str)
    return {k: _undescribed(v) for k, v in part.items() if not (is_prose and k == "description")}


def install(api, manifests):
    """Return once the cluster serves these custom kinds and no others."""
    wanted = {crd["metadata"]["name"]: crd for crd in manifests}
    present = {crd["metadata"]["name"]: crd for crd in api.get(_CRDS)["items"]}
    for name, crd in present.items():
        if name not in wanted or _mark(wanted[name]) != _mark(crd):
            api.delete(f"{_CRDS}/{name}")
            eventually(lambda name=name: not api.find(f"{_CRDS}/{name}"))
    for name, crd in wanted.items():
        if name not in present or _mark(present[name]) != _mark(crd):
            api.create(_CRDS, crd)

    def served():
        found = ((f"{one.plural}.{one.group}", one.version) for one in discover(api))
        return {(name, version) for name, version in found if name in wanted | present}

    expected = {(name, version) for name, crd in wanted.items() for version in _versions(crd)}
    eventually(lambda: served() == expected)


def _versions(crd):
    return [version["name"] for version in crd["spec"]["versions"] if version["served"]]


def _mark(crd):
    """What tells apart two CRDs of one name."""
    return _versions(crd), crd["spec"]["names"].get("categories")
