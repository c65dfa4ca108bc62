"""Work gets the very devices that it was admitted for, from the real scheduler."""

import pytest

from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS
from tests.support.claims import MIG, MIG_CLASS, card, choice, claiming, listing, mig, template
from tests.support.dispatcher import reaches
from tests.support.manifests import model, pod, quota, wrapper

SMALL, LARGE = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-3g.20gb"
NEEDS_40 = {"gpu-spawner/gpu-memory": "40Gi"}
CARDS = card("t4", "Tesla T4", "15Gi"), card("a6000", "NVIDIA RTX A6000", "48Gi")


def using(name, source, *items, **options):
    made = pod(name)
    return wrapper(name, *items, made | {"spec": claiming(made["spec"], source)}, **options)


def devices_of(cluster, name):
    reaches(cluster, name, running=1)
    [made] = cluster.get("Pod", name)["status"]["resourceClaimStatuses"]
    allocation = cluster.get("ResourceClaim", made["resourceClaimName"])["status"]["allocation"]
    return [one["device"] for one in allocation["devices"]["results"]]


def test_a_claim_is_held_to_the_slice_or_the_card_that_was_admitted(cluster, start_dispatcher):
    cluster.add_node("cut")
    cluster.add_node("mixed", labels=model("NVIDIA-RTX-A6000", 49140))
    everything, allowed = ({SMALL: 1, LARGE: n, "nvidia.com/gpu": 2} for n in (1, 0))
    # Left alone, the scheduler would give out the first device of each list.
    cluster.create_all(
        DEVICE_CLASS,
        MIG_CLASS,
        listing("cut", mig("large", "3g.20gb"), mig("small", "1g.5gb")),
        mixed := listing("mixed", *CARDS),
        template("any-card", choice()),
        *quota(everything, {"default": allowed}, hard=["default"]),
    )
    start_dispatcher()

    cluster.create(using("slice", "own", template("own", choice(of=MIG))))
    assert devices_of(cluster, "slice") == ["small"]
    charged = reaches(cluster, "slice", running=1)["charged"]
    assert (charged[SMALL], charged.get(LARGE, 0)) == (1, 0)

    cluster.create(using("first", "any-card", annotations=NEEDS_40))
    cluster.create(wrapper("second", annotations=NEEDS_40))
    assert devices_of(cluster, "first") == ["a6000"]
    assert reaches(cluster, "first", running=1)["gpumodel"] == "NVIDIA-RTX-A6000"
    reaches(cluster, "second", reason="waits-for-capacity")

    # Its driver restarts, and the node has no label to say that it runs one.
    cluster.delete("ResourceSlice", mixed["metadata"]["name"])
    cluster.delete("AppWrapper", "first")
    cluster.create(using("third", "any-card"))
    assert "missing devices" in reaches(cluster, "third", reason="waits-for-capacity")["message"]
    cluster.create(mixed)
    assert devices_of(cluster, "second") == ["a6000"]
    assert devices_of(cluster, "third") == ["t4"]


@pytest.mark.soak
def test_a_notebook_gets_the_model_that_it_chose_on_a_node_of_two(cluster, start_either_hub):
    cluster.add_node("mixed", labels=model("Tesla-T4", 15360))
    cluster.create_all(DEVICE_CLASS, listing("mixed", *CARDS))
    hub = start_either_hub()

    for user, options, device in [
        ("ada", {"gpu_memory": 40}, "a6000"),
        ("bob", {"gpu_model": "Tesla-T4"}, "t4"),
    ]:
        hub.start(user, {"gpu": 1, **options})
        hub.wait_until_ready(user)
        assert devices_of(cluster, f"jupyter-{user}") == [device]
