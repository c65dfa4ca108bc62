"""Requests for more time, with a real dispatcher."""

from gpu_spawner.formats.appwrapper.wrapper import EXTEND
from tests.support.dispatcher import published, reaches, status
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

HOUR = 3600


def test_each_request_is_answered_once_and_keeps_the_estimates(cluster, start_dispatcher):
    def annotate(name, request):
        cluster.patch("AppWrapper", name, {"metadata": {"annotations": {EXTEND: request}}})

    def limit_after(name, request):
        eventually(lambda: status(cluster, name).get("extension", {}).get("request") == request)
        return status(cluster, name)["terms"]["timeLimit"]

    cluster.add_node("gpu", gpus=2)
    first = start_dispatcher()
    for name in "ab":
        cluster.create(wrapper(name, schedulingSpec={"dispatchDuration": {"limit": HOUR}}))
        reaches(cluster, name, running=1)
    for name in "ab":
        annotate(name, "1")
    assert [limit_after(name, "1") for name in "ab"] == [2 * HOUR, 2 * HOUR]
    cluster.create(wrapper("waiter"))
    estimate = published(cluster, ["waiter"])["waiter"]["starts_by"]

    # The next leader finds two requests. The waiter is owed the GPU that is free first.
    first.process.terminate()
    first.process.wait()
    for name in "ab":
        annotate(name, "2")
    start_dispatcher()

    assert [limit_after(name, "2") for name in "ab"] == [2 * HOUR, 3 * HOUR]
    assert "would delay somebody" in status(cluster, "a")["extension"]["notice"]
    assert published(cluster, ["waiter"])["waiter"]["starts_by"] == estimate
