"""Only a back end that can give a pod a claim promises a DRA driver's GPUs to a limit."""

import pytest

from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from gpu_spawner.queue import Outcome, Request, connect
from tests.queue.back_ends.test_contract import BACK_ENDS, TEAM, quota_objects
from tests.support.manifests import pod


@pytest.mark.parametrize(
    ("installed", "back_end", "outcome"),
    [
        (BACK_ENDS[name][0], name, outcome)
        for name, outcome in (
            ("builtin", Outcome.STARTS_NOW),
            ("kueue-wrapped", Outcome.NEVER_FITS),
            ("mcad-2023", Outcome.NEVER_FITS),
        )
    ],
)
async def test_a_limit_on_a_cluster_with_only_dra(cluster, back_end, outcome):
    cluster.add_node("dra")
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 1), *quota_objects(cluster, back_end))
    request = Request(name="w", namespace=cluster.namespace, team=TEAM, objects=[pod("w", 1)])
    async with connect(cluster.kubeconfig) as queue:
        assert (await queue.preview(request)).outcome is outcome
