"""The dispatcher keeps fair share's sums in the cluster."""

import json
import time

from tests.support.dispatcher import finish, published, reaches
from tests.support.manifests import settings, wrapper
from tests.support.waiting import eventually

USER = "gpu-spawner/user"


def of(user, name):
    return wrapper(name, annotations={USER: user})


def test_recent_use_orders_the_line_and_outlasts_the_dispatcher(cluster, start_dispatcher):
    def sums():
        found = cluster.get("ConfigMap", "gpu-spawner-use")
        stored = json.loads(found["data"]["use.json"]) if found else {"sums": []}
        return {one["user"]: one for one in stored["sums"]}

    cluster.add_node("gpu", gpus=1)
    began = time.time()
    cluster.create_all(settings(fairShareHalfLife="1d"), of("ann", "first"))
    dispatcher = start_dispatcher()
    reaches(cluster, "first", running=1, user="ann")
    cluster.create(of("ann", "second"))
    reaches(cluster, "second", user="ann")
    cluster.patch("AppWrapper", "second", {"metadata": {"annotations": {USER: "new"}}})
    cluster.create(of("bob", "late"))

    line = published(cluster, ["late", "second"])
    assert "Your recent use" in line["second"]["notice"]
    assert "recent use" not in line["late"]["notice"]

    eventually(sums)
    dispatcher.kill()
    finish(cluster, "first")
    cluster.delete("Lease", "gpu-spawner")
    start_dispatcher()

    reaches(cluster, "late", running=1)
    ann, bob = (f"{cluster.namespace}/{name}" for name in ("ann", "bob"))
    eventually(lambda: bob in sums())
    assert "gpus" not in sums()[ann]
    assert 0 < sums()[ann]["gpuSeconds"] < time.time() - began
