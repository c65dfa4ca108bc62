"""Every command, manifest and hub config in the docs, run in its page's order against the demo."""

import json

import pytest
import yaml

from gpu_spawner.demo import deployment
from gpu_spawner.demo.process import free_ports
from gpu_spawner.history import store
from gpu_spawner.history.database import FILE_NAME
from tests.docs.examples import NOT_RUN, ROOT, examples
from tests.soak.reader import Reader
from tests.support.history import a_busy_march
from tests.support.hub import hub_config

RUN = [example for example in examples() if not example.is_in(NOT_RUN)]
TRY_IT = "docs/guides/try-it.md"


def on(page, having=""):
    return [one for one in RUN if one.page == page and having in one.text]


def save(name, text):
    return f"cat > {name} <<'END'\n{text}\nEND\n"


def start(user, **options):
    return (
        f'curl -H "Authorization: token $TOKEN" $HUB/hub/api/users/{user}/server '
        f"-d '{json.dumps(options)}'\n"
    )


def reaches(wrapper, state):
    wait = f"kubectl wait appwrapper/{wrapper}"
    return f"{wait} --for=create\n{wait} --for=jsonpath='{{.status.state}}'={state}\n"


MONTHLY = "docs/guides/monthly-report.md"
A100S = {"gpu": 4, "gpu_model": "NVIDIA-A100-SXM4-80GB"}
WRAPPER = on("docs/workloads.md", "kind: AppWrapper")[0].text
MORE_GPUS = "".join(one.text for one in on(TRY_IT, "big-1"))
PRESET = {
    "apiVersion": "serving.kserve.io/v1alpha1",
    "kind": "LLMInferenceServiceConfig",
    "metadata": {"name": "kserve-config-llm-template", "namespace": "kserve"},
}
# What a page takes for granted, by the first of its examples that needs it.
GIVEN = {
    ("docs/guides/class.md", "load_groups"): MORE_GPUS,
    ("docs/guides/labs.md", "load_groups"): MORE_GPUS,
    (
        "docs/guides/install.md",
        "--create-namespace",
    ): "kubectl create namespace jhub; export ACCOUNT=hub",
    ("docs/guides/install.md", "enabled=false"): "helm uninstall gpu-spawner -n gpu-spawner",
    (MONTHLY, "gpu-spawner usage"): save("jupyterhub_config.py", on(MONTHLY, "gpu_prices")[0].text),
    ("docs/command-line.md", "my-wrapper.yaml"): save("my-wrapper.yaml", WRAPPER),
    ("docs/scaling.md", "wrappers.yaml"): save("wrappers.yaml", WRAPPER)
    + "kubectl get nodes -o yaml > nodes.yaml; kubectl get machinesets -o yaml > pools.yaml",
    ("docs/controls.md", "promote ada"): start("bo", duration=3600, **A100S)
    + reaches("jupyter-bo", "Running")
    + start("ada", **A100S)
    + reaches("jupyter-ada", "Pending")
    + save("sweep.yaml", WRAPPER.replace("train", "sweep-17").replace("gpu: 1", "gpu: 4"))
    + "kubectl apply -f sweep.yaml",
    ("serving/README.md", "-n kserve"): save("preset.yaml", yaml.safe_dump(PRESET))
    + "kubectl create namespace kserve; kubectl create -f preset.yaml",
    ("serving/README.md", "-n knative-serving"): "kubectl create namespace knative-serving\n"
    "kubectl create configmap config-features -n knative-serving",
}
# What must hold at the end of a page that does not show it.
THEN = {
    "docs/data-scientists.md": reaches("jupyter-ada", "Running"),
    MONTHLY: "rm jupyterhub_config.py; grep '^vision,1760' march.csv && grep ,616.0, charges.csv",
}


@pytest.fixture(scope="module")
def terminal(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    for name in ("deploy", "serving"):
        (clone / name).symlink_to(ROOT / name)
    (config := clone / "quick.py").write_text(hub_config("", lab=False))
    with deployment.run(clone / ".demo", *free_ports(1), config_files=[config]) as demo:
        reader = Reader(demo, clone)
        for example in on(TRY_IT, "export "):
            reader.follow(example)
        for user in ("ada", "bo"):
            reader.hub.create_user(user)
        (clone / FILE_NAME).symlink_to(demo.hub.directory / FILE_NAME)
        store.open(str(demo.hub.directory / FILE_NAME)).write(a_busy_march())
        yield reader


@pytest.fixture
def reader(terminal):
    settings = json.loads(terminal.run("kubectl get configmap gpu-spawner -o json"))
    yield terminal
    terminal.clear_up(json.dumps(settings | {"metadata": {"name": "gpu-spawner"}}))


@pytest.mark.parametrize("page", sorted({example.page for example in RUN}))
def test_a_page_can_be_followed(reader, page):
    given = {sign: script for (where, sign), script in GIVEN.items() if where == page}
    reader.configure_hub(on(page))

    for example in on(page):
        for sign in [sign for sign in given if sign in example.text]:
            reader.run(given.pop(sign))
        reader.follow(example)

    assert not given, "no example needs these any more"
    reader.run(THEN.get(page, ""))
