"""Where reservations or budgets cannot be had, the commands say why, and the queue goes on."""

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from tests.support import kueue, upstream_crds
from tests.support.dispatcher import reaches
from tests.support.manifests import settings, wrapper

RESERVE = ["reserve", "ml", "--team", "a", "--gpus", "1", "--from", "now", "--for", "1h"]
BUDGET = ["budget", "grant", "--team", "a", "--hours", "5"]


def run(kubeconfig, *args):
    return CliRunner().invoke(main, args, env={"KUBECONFIG": str(kubeconfig)})


@pytest.mark.soak
def test_under_kueue_one_is_refused_and_doctor_names_one_that_exists(cluster):
    cluster.add_node("gpu", gpus=1)
    assert "No dispatcher has checked it" in run(cluster.kubeconfig, *RESERVE).stdout
    assert "No dispatcher is running" in run(cluster.kubeconfig, *BUDGET).stdout
    cluster.create(kueue.local_queue("default", "any"))

    refused = run(cluster.kubeconfig, *RESERVE)

    assert (refused.exit_code, "need the built-in queue" in refused.stderr) == (1, True)
    assert "Budgets need the built-in queue" in run(cluster.kubeconfig, *BUDGET).stderr
    found = run(cluster.kubeconfig, "doctor").stdout
    assert "Reservation ml is ignored under Kueue" in found
    assert "Budget grant is ignored under Kueue" in found
    assert "grant" not in run(cluster.kubeconfig, "status").stdout


def test_a_site_that_may_not_read_them_goes_on_as_before(cluster):
    groups = ["", "mcad.ibm.com", "ibm.com", "coordination.k8s.io"]
    rule = {"apiGroups": groups, "resources": ["*"], "verbs": ["list", "watch", "create"]}
    kubeconfig = cluster.kubeconfig_for([], [rule])

    assert "Back end: builtin" in run(kubeconfig, "status").stdout
    assert "permission to read reservations" in run(kubeconfig, *RESERVE).stderr.lower()
    assert "permission to read budgets" in run(kubeconfig, *BUDGET).stderr.lower()
    assert "grant list and watch on budgets" in run(kubeconfig, "doctor").stdout


@pytest.mark.parametrize("installed", [(upstream_crds.MCAD_1_40, upstream_crds.KUEUE)])
def test_under_mcad_one_is_refused(cluster):
    cluster.create(settings(backend="mcad"))
    for command in (RESERVE, BUDGET, ["budget"]):
        refused = run(cluster.kubeconfig, *command)
        assert (refused.exit_code, "MCAD is in use" in refused.stderr) == (1, True)


def test_a_site_without_the_crd_goes_on_as_before(cluster, shared_or_none, start_dispatcher):
    crds = upstream_crds.load(shared_or_none, upstream_crds.OURS_AND_KUEUE)
    older = [crd for crd in crds if crd["spec"]["names"]["kind"] not in ("Reservation", "Budget")]
    upstream_crds.install(cluster.plane.api, older)
    try:
        cluster.add_node("gpu", gpus=1)
        start_dispatcher()
        cluster.create(wrapper("work"))
        reaches(cluster, "work", running=1)
        assert "for reservations or for budgets" in run(cluster.kubeconfig, "doctor").stdout
        for command in (RESERVE, BUDGET):
            assert "gpu-spawner crds" in run(cluster.kubeconfig, *command).stderr
    finally:
        upstream_crds.install(cluster.plane.api, crds)
