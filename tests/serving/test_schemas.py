"""What we render has a place in KServe's real schema."""

import yaml

from tests.support.serving import EXAMPLES, load, run
from tests.support.waiting import eventually

# The other tests have KServe's own group, with kinds that keep any field.
GROUP = "full.kserve.test"


def test_the_full_crd_prunes_nothing_that_is_rendered(cluster, shared):
    sources = load(
        shared / "cases/004-gpu-setting/servingruntimes-config.yaml",
        shared / "kserve-samples/runtimes/kserve-huggingfaceserver-multinode.yaml",
    )
    rendered = [
        yaml.safe_load(run("render", [one], f"--gpus={n}").stdout)
        for one in sources
        for n in (0, 1)
    ]
    [crd] = load(shared / "crds/kserve-full/serving.kserve.io_servingruntimes.yaml")
    crd["metadata"] = {"name": f"servingruntimes.{GROUP}"}
    crd["spec"]["group"] = GROUP
    cluster.create(crd)
    eventually(lambda: GROUP in cluster.kubectl("api-versions"))

    header = {"apiVersion": f"{GROUP}/v1alpha1", "kind": "ServingRuntime"}
    for one in (*rendered, *load(EXAMPLES / "runtimes.yaml")):
        stored = cluster.create(one | header | {"metadata": {"generateName": "runtime-"}})
        assert stored["spec"] == one["spec"]
    # Left in place, it would be a second answer to the name ServingRuntime.
    cluster.delete("CustomResourceDefinition", crd["metadata"]["name"])
    eventually(lambda: GROUP not in cluster.kubectl("api-versions"))
