"""What people must be told about Knative, which is how KServe runs models by default."""

from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.kserve.inference_service import PROGRESS_DEADLINE

_POD_FIELDS = ("affinity", "nodeSelector", "tolerations")

DEADLINE_WARNING = (
    "Knative fails a revision whose pods wait longer than its progress deadline, which is "
    f'10 minutes by default. To wait longer, add the annotation {PROGRESS_DEADLINE}: "24h".'
)


def flags_warning(spec: Json) -> str:
    """For a runtime. ModelMesh and multi-node models never run on Knative."""
    used = [field for field in _POD_FIELDS if spec.get(field)]
    if not used or spec.get("multiModel") or "workerSpec" in spec:
        return ""
    flags = " and ".join(f"kubernetes.podspec-{field.lower()}" for field in used)
    return (
        f"Knative, KServe's default mode, rejects this runtime's {' and '.join(used)} unless you "
        f'set {flags} to "enabled" in the ConfigMap knative-serving/config-features.'
    )
