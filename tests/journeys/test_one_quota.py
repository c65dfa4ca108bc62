"""A team's notebooks and model servers share one quota."""

from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.support.dispatcher import reaches
from tests.support.manifests import deployment, quota, settings
from tests.support.serving import EXAMPLES, load
from tests.support.waiting import eventually
from tests.support.webhook import installed, models_namespace, why_waiting

HUB = """
c.JupyterHub.services = []
c.JupyterHub.load_groups = {"vision": {"users": ["ada"]}}
"""


def test_a_model_and_a_notebook_wait_for_each_other(
    cluster, machine_controller, start_dispatcher, start_either_hub, tmp_path
):
    space = models_namespace(cluster)
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(
        *load(EXAMPLES / "runtimes.yaml"),
        *quota(2, {"vision": 2}),
        settings(namespaces=f"{space}: {{teams: [vision]}}"),
        pool_manifest("gpus", maximum=3, gpus=1, boot_seconds=0),
    )

    def replicas():
        """How many run, and how many wait for quota."""
        pods = cluster.list("Pod", space)
        running = sum(pod["status"]["phase"] == "Running" for pod in pods)
        return running, sum("Waiting for quota" in why_waiting(pod) for pod in pods)

    def scale(count):
        cluster.patch("Deployment", "classifier", {"spec": {"replicas": count}}, space)

    with installed(cluster, tmp_path) as (_, tenant, dispatcher):
        start_dispatcher("--scale-up", kubeconfig=dispatcher)
        tenant.apply(*load(EXAMPLES / "inference-service.yaml"))
        # The test plays KServe, which makes this Deployment, and its autoscaler.
        predictor = deployment("classifier", gpus=1, replicas=3)
        labels = predictor["spec"]["template"]["metadata"]["labels"]
        labels["serving.kserve.io/inferenceservice"] = "classifier"
        tenant.apply(predictor)
        hub = start_either_hub(HUB)

        # The second replica gets a new node. The third is short of quota, so it gets none.
        eventually(lambda: replicas() == (2, 1))
        assert cluster.get("MachineSet", "gpus")["spec"]["replicas"] == 1
        scale(2)
        eventually(lambda: replicas() == (2, 0))

        hub.start("ada", {"gpu": 1})
        eventually(lambda: cluster.get("AppWrapper", "jupyter-ada"))
        reaches(cluster, "jupyter-ada", reason="waits-for-quota")
        scale(1)
        hub.wait_until_ready("ada")

        scale(2)
        eventually(lambda: replicas() == (1, 1))
        hub.stop("ada")
        eventually(lambda: replicas() == (2, 0))
