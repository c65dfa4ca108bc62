"""A spare job fills an idle GPU, and gives it up to a notebook."""

import pytest

from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.manifests import settings
from tests.support.waiting import eventually

# It takes its time over SIGTERM, until the test lets it go.
SCRIPT = f"""
leave() {{ echo saving; {until_file("saved")[2]} exit 0; }}
trap leave TERM
echo "attempt $GPU_JOB_ATTEMPT"
{until_file("done")[2]}
"""


@pytest.mark.soak
def test_a_notebook_takes_a_spare_jobs_gpu_and_the_job_runs_again(cluster, kubelet, start_hub):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(poolsComplete="true"))
    hub = start_hub(JOBS_ON + "c.GPUSpawner.gpu_choice = True")
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    job = ada.run(["sh", "-c", SCRIPT], spare=True)
    eventually(lambda: "attempt 1" in ada.log(job))

    hub.create_user("bo")
    hub.start("bo", {"gpu": 1})
    eventually(lambda: "saving" in ada.log(job))
    eventually(lambda: "using spare room is stopping" in hub.api("GET", "/gpu/server/bo/").text)
    (ada.home / "saved").touch()
    hub.wait_until_ready("bo")
    ada.reaches(job, "waiting", "nobody else wants")

    hub.stop("bo")
    eventually(lambda: "attempt 2" in ada.log(job))
    (ada.home / "done").touch()
    ada.reaches(job, "succeeded")
