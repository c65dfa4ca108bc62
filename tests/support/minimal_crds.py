"""Our own stand-ins for Kueue's and MCAD's CRDs: their names and versions, and any content."""

from gpu_spawner.demo.api import schemaless_crd
from gpu_spawner.formats.kind import Resource

_KUEUE = "kueue.x-k8s.io/v1beta2"


def _crd(api_version, kind, *, namespaced=True, status=True):
    resource = Resource(api_version, kind, f"{kind.lower()}s", namespaced)
    return schemaless_crd(resource, subresources={"status": {}} if status else {})


KUEUE = [
    _crd(_KUEUE, "Workload"),
    _crd(_KUEUE, "LocalQueue"),
    _crd(_KUEUE, "ClusterQueue", namespaced=False),
    _crd(_KUEUE, "Cohort", namespaced=False),
    _crd(_KUEUE, "ResourceFlavor", namespaced=False, status=False),
]
APPWRAPPER = [_crd("workload.codeflare.dev/v1beta2", "AppWrapper")]
MCAD_2023 = [
    _crd("mcad.ibm.com/v1beta1", "AppWrapper", status=False),
    _crd("ibm.com/v1", "QuotaSubtree"),
]
MCAD_1_40 = [
    _crd("workload.codeflare.dev/v1beta1", "AppWrapper"),
    _crd("quota.codeflare.dev/v1alpha1", "QuotaSubtree", status=False),
]
