"""`promote`, `hold`, `resume` and `extend`, which need no dispatcher."""

import pytest

from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from tests.support.claims import choice, claiming, template
from tests.support.controls import run, timed
from tests.support.manifests import pod, wrapper


def test_a_promotion_is_for_what_was_asked_and_by_whom(cluster):
    cluster.create_all(timed("ada"), timed("thesis", "ada"))
    assert "could mean any of" in run(cluster.kubeconfig, "promote", "ada", exits=2)
    run(cluster.kubeconfig, "promote", f"{cluster.namespace}/ada")
    assert '"promoted": true' in run(cluster.kubeconfig, "status", "-o", "json")
    cluster.patch("AppWrapper", "ada", {"spec": timed("ada", gpus=8)["spec"]})
    assert '"promoted": true' not in run(cluster.kubeconfig, "status", "-o", "json")


def test_a_promotion_covers_the_devices_that_were_claimed(cluster):
    def claims(name):
        work = pod("work")
        return wrapper("work", work | {"spec": claiming(work["spec"], template=name)})

    def is_promoted():
        return '"promoted": true' in run(cluster.kubeconfig, "status", "-o", "json")

    cluster.add_node("gpu")
    cluster.create_all(DEVICE_CLASS, slice_manifest("gpu", 2))
    cluster.create_all(template("one", choice(1)), template("two", choice(2)), claims("one"))
    run(cluster.kubeconfig, "promote", "work")
    assert is_promoted()
    cluster.patch("AppWrapper", "work", {"spec": claims("two")["spec"]})
    assert not is_promoted()


def test_a_hold_lasts_until_it_is_resumed(cluster):
    cluster.create(timed("work"))
    run(cluster.kubeconfig, "hold", "work")
    assert "on hold already" in run(cluster.kubeconfig, "hold", "work", exits=1)
    assert "at the place that it kept" in run(cluster.kubeconfig, "resume", "work")


@pytest.mark.parametrize("by", ["soon", "0", "--2h", "", "99999d"])
def test_a_bad_change_of_time_is_named(by):
    assert "'--by'" in run("no-cluster", "extend", "ada", f"--by={by}", exits=2)
