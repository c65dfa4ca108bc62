"""The API server's rules for requests and limits, applied before an object takes any room."""

from gpu_spawner.core.model.quantity import format_amount
from gpu_spawner.core.model.resources import is_extended
from gpu_spawner.formats.appwrapper import templates
from gpu_spawner.formats.appwrapper.part import Part
from gpu_spawner.formats.k8s.pod_spec import Requirements
from gpu_spawner.formats.kind import FormatError, convert


def bad_limit(manifest: Part) -> str:
    """Why the API server would reject its pods, or nothing."""
    try:
        _check_all(manifest)
    except FormatError as error:
        return str(error)
    return ""


def _check_all(manifest: Part) -> None:
    for template, _ in templates.find(manifest):
        for key in ("initContainers", "containers"):
            for container in (template / "spec").each(key):
                _check(container / "resources")


def _check(resources: Part) -> None:
    where = resources.path
    found = convert(resources.fields, Requirements, where)
    limits = found.limited(where)
    for name, request in found.requested(where).items():
        exact, limit = _cannot_overcommit(name), limits.get(name)
        asked = format_amount(name, request)
        if limit is None and exact:
            raise FormatError(
                f"{where}.limits has no {name}, though {asked} is requested. Kubernetes needs a "
                f"limit for it. Write {name}: {asked} there."
            )
        if limit is not None and (request > limit or (exact and request < limit)):
            fix = "Make them equal" if exact else "Lower the request, or raise the limit"
            raise FormatError(
                f"{where}.requests has {asked} {name}, but the limit is "
                f"{format_amount(name, limit)}, which Kubernetes rejects. {fix}."
            )


def _cannot_overcommit(name: str) -> bool:
    return name.startswith("hugepages-") or (is_extended(name) and "kubernetes.io/" not in name)
