"""What a real hub and dispatcher record, and what a replay makes of it."""

import time

from click.testing import CliRunner

from gpu_spawner.cli import main
from tests.compatibility.commands import on_files
from tests.support.dispatcher import finish
from tests.support.history import runs_in
from tests.support.manifests import model, pod, wrapper
from tests.support.waiting import eventually

PRODUCT = "nvidia.com/gpu.product"
CONFIG = """
large = {"node_selector": {"nvidia.com/gpu.product": "A100"}}
c.GPUSpawner.gpu_choice = True
c.KubeSpawner.profile_list = [
    {"display_name": "any", "default": True},
    {"display_name": "large", "kubespawner_override": large},
]
c.JupyterHub.services.append({"name": "jupyterhub-idle-culler", "api_token": "c" * 32})
c.JupyterHub.load_roles.append(
    {"name": "culler", "scopes": ["delete:servers"], "services": ["jupyterhub-idle-culler"]}
)
"""
# The list of runs has its times to the second.
ROUNDING = 2


def test_replaying_a_real_history_gives_its_waits_back(cluster, start_hub, tmp_path):
    nodes = [
        cluster.add_node("large", gpus=1, labels=model("A100", 40960)),
        cluster.add_node("small", gpus=2, labels=model("T4")),
    ]
    hub = start_hub(CONFIG)
    history = hub.process.directory / "gpu-history.sqlite"

    def run_of(user, having):
        return eventually(
            lambda: [run for run in runs_in(history) if run.user == user and getattr(run, having)]
        )[0]

    hub.start("ada", {"gpu": 1, "gpu_model": "A100"})
    hub.wait_until_ready("ada")
    hub.start("bo", {"gpu": 1, "profile": "large"})
    ada, bo = run_of("ada", "started"), run_of("bo", "submitted")
    eventually(lambda: time.time() - bo.submitted > ada.started - ada.submitted + 2 * ROUNDING)
    hub.stop("ada")
    hub.wait_until_ready("bo")
    hub.api("DELETE", "/users/bo/server", headers={"Authorization": f"token {'c' * 32}"})
    ada, bo = run_of("ada", "ended"), run_of("bo", "ended")
    assert [(run.models, run.stopped_by) for run in (ada, bo)] == [
        ("A100", "admin"),
        ("A100", "culler"),
    ]

    listed = CliRunner().invoke(main, ["usage", "--runs", "--db", str(history)])
    (runs := tmp_path / "runs.csv").write_text(listed.stdout)
    replayed = on_files(f"replay --runs {runs}", *nodes)["wait_p95"]
    # In a replay, pods take no time to start or to stop.
    handovers = (ada.started - ada.submitted) + (bo.started - ada.ended)
    assert abs(replayed + handovers - (bo.started - bo.submitted)) < ROUNDING < replayed

    pods = pod("a", 1, nodeSelector={PRODUCT: "A100"}), pod("b", 2, nodeSelector={PRODUCT: "T4"})
    cluster.create(wrapper("both", *pods, annotations={"gpu-spawner/user": "cy"}))
    eventually(lambda: run_of("cy", "started").model == "T4=2|A100=1")
    eventually(lambda: cluster.get("AppWrapper", "both")["status"].get("running") == 2)
    finish(cluster, "both")
    assert run_of("cy", "ended").model == "T4=2|A100=1"
