"""Runs are recorded under the back ends that are not ours."""

from dataclasses import replace

import pytest

from tests.queue.back_ends.test_contract import BACK_ENDS, TEAM, installed, site, work
from tests.support.history import recording, runs_in, states_in
from tests.support.manifests import GPU, model
from tests.support.waiting import soon

__all__ = ["installed", "site"]


@pytest.fixture(params=[name for name in BACK_ENDS if name not in ("builtin", "mcad-2023")])
def back_end(request):
    return request.param


async def test_a_run_and_a_request_that_gave_up(site, tmp_path):
    url = tmp_path / "history.sqlite"
    site.add_node("gpu", gpus=2, labels=model("T4"))
    site.add_node("other", gpus=2, labels=model("L4"))

    async def submit(name):
        request = work(site, name, "200m")
        request.objects[0]["spec"]["containers"][0]["resources"]["limits"][GPU] = 1
        request.objects[0]["spec"]["nodeSelector"] = model("T4")
        annotations = {"gpu-spawner/user": "ada", "gpu-spawner/gpu-memory": "8Gi"}
        await queue.submit(replace(request, annotations=annotations))

    async with recording(site, url) as queue:
        await submit("first")
        await soon(lambda: states_in(url) == [("first", "running")])
        await submit("second")
        await queue.cancel("second", site.namespace)
        await queue.cancel("first", site.namespace)

    assert states_in(url) == [("first", "stopped"), ("second", "gave-up")]
    [run] = (run for run in runs_in(url) if run.started)
    assert (run.user, run.team, run.model, run.gpus) == ("ada", TEAM, "T4", 1)
    assert (run.models, run.gpu_memory, run.estimated) == ("T4", 8192, False)
