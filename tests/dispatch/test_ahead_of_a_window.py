"""What the dispatcher does ahead of a window: it tells work, stops it, and grows pools."""

from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.support.dispatcher import reaches, status
from tests.support.manifests import quota, settings, wrapper
from tests.support.reserving import event, run
from tests.support.waiting import eventually


def test_ahead_of_a_window(cluster, start_dispatcher, machine_controller, subtests):
    cluster.add_node("gpu", gpus=2)
    teams = quota(4, {"course": 2, "default": 2})
    cluster.create_all(*teams, settings(idleNodeTimeout="1s"), wrapper("endless", gpus=2))
    start_dispatcher("--reclaim-notice", "1", "--scale-up")
    reaches(cluster, "endless", running=1)

    with subtests.test("work on a node that is due for maintenance is told"):
        assert "endless" in run(cluster, "reserve fan --node gpu --from now").stdout
        assert event(cluster, "MaintenanceDue")["involvedObject"]["name"] == "endless"
        assert "evictat" not in status(cluster, "endless")
        run(cluster, "reserve fan --cancel")

    with subtests.test("a cancellation takes the warning back"):
        run(cluster, "reserve fan --node gpu --stop-running --from +5m")
        assert "evictat" in reaches(cluster, "endless", reason="maintenance")
        run(cluster, "reserve fan --cancel")
        reaches(cluster, "endless", evictat=None, running=1)

    with subtests.test("a pool grows ahead of the window, and shrinks once that is gone"):
        cluster.create(pool_manifest("more", maximum=3, gpus=1, boot_seconds=0))
        made = run(cluster, "reserve lab --team course --gpus 2 --for 1h --from +10m")
        assert "In its way" not in made.stdout
        eventually(lambda: len(cluster.list("Node")) == 3)
        assert cluster.get("MachineSet", "more")["spec"]["replicas"] == 2
        run(cluster, "reserve lab --cancel")
        eventually(lambda: len(cluster.list("Node")) == 1)
        cluster.delete("MachineSet", "more")

    with subtests.test("work is stopped if the reservation says so"):
        run(cluster, "reserve due --team course --gpus 2 --for 1h --from now --stop-running")
        eventually(lambda: status(cluster, "endless").get("numberOfRequeueings") == 1)
        assert "Reservation due" in str(status(cluster, "endless")["conditions"])
        cluster.create(wrapper("class", gpus=2, team="course"))
        reaches(cluster, "class", running=1)
        assert status(cluster, "endless")["state"] == "Pending"
