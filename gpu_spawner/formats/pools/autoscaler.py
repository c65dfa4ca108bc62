"""Objects whose presence shows that an autoscaler runs here."""

from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.kind import Kind, Object, Resource


def _present(_: Object) -> bool:
    return True


AUTOSCALER_STATUS = Kind(CONFIG_MAPS, Object, _present, name="cluster-autoscaler-status")
KARPENTER_POOLS = Kind(
    Resource("karpenter.sh/v1", "NodePool", "nodepools", namespaced=False),
    Object,
    _present,
    optional=True,
)
