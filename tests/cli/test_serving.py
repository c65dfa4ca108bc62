import json
import re

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from tests.support.manifests import GPU, config_map
from tests.support.serving import EXAMPLES, TOLERATION, container, run, runtime, service

TWO_CONTAINERS = runtime("2", own=True, containers=[container("proxy", 1), container()])


def render(objects, gpus):
    result = run("render", objects, f"--gpus={gpus}")
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("command", ["options", "check"])
def test_the_guide_shows_what_its_examples_print(command):
    files = [str(EXAMPLES / name) for name in ("runtimes.yaml", "inference-service.yaml")]
    result = CliRunner().invoke(main, ["serving", command, "-o", "json", "-f", *files])

    assert result.exit_code == 0
    assert json.dumps(json.loads(result.stdout)[:1]) in (EXAMPLES / "README.md").read_text()


def test_gpus_go_on_the_model_container_alone():
    spec = yaml.safe_load(render([TWO_CONTAINERS], 2))["spec"]
    proxy, model = spec["containers"]

    assert GPU not in str(proxy)
    assert model["resources"] == {"requests": {GPU: "2"}, "limits": {GPU: "2"}}
    assert spec["tolerations"] == [TOLERATION]
    assert "affinity" not in spec


def test_with_no_gpus_it_prefers_nodes_without_any():
    spec = yaml.safe_load(render(render([TWO_CONTAINERS], 2), 0))["spec"]

    assert "NotIn" in str(spec.pop("affinity"))
    assert GPU not in str(spec)


@pytest.mark.parametrize(
    ("written", "gpus", "flags"),
    [
        (runtime("1"), 1, ["tolerations"]),
        (runtime("1"), 0, ["affinity"]),
        (runtime("1", nodeSelector={"disk": "fast"}), 1, ["nodeselector", "tolerations"]),
        (runtime("1", multiModel=True), 1, []),
    ],
)
def test_render_names_the_flags_that_knative_needs(written, gpus, flags):
    result = run("render", [written], f"--gpus={gpus}")

    assert re.findall(r"kubernetes\.podspec-(\w+)", result.stderr) == flags
    assert "podspec" not in result.stdout


@pytest.mark.parametrize("gpus", [0, 1])
def test_rendering_again_changes_nothing(gpus):
    once = render([TWO_CONTAINERS], gpus)
    assert render(once, gpus) == once


@pytest.mark.parametrize("setting", ["1", "0", "hidden", "two"])
def test_nothing_is_rendered_above_the_gpu_limit(setting):
    result = run("render", [runtime(setting)], "--gpus=2")

    assert (result.exit_code, result.stdout) == (1, "")
    assert "ClusterServingRuntime server" in result.stderr


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([runtime("-1")], '"-1", which means nothing'),
        ([runtime("autodetect")], "Pass the Nodes too"),
    ],
)
def test_options_says_why_it_offers_nothing(objects, words):
    result = run("options", objects, "-o", "json")

    assert json.loads(result.stdout)[0]["choices"] == []
    assert words in result.stderr


@pytest.mark.parametrize(
    ("command", "objects", "words"),
    [
        ("check", "a: [", "line"),
        ("check", [service("many")], "spec.predictor.model.resources.limits.nvidia.com/gpu"),
        ("check", [service(-1)], "nvidia.com/gpu"),
        ("check", [service() | {"spec": {}}], "predictor"),
        ("check", [service(predictor={"minReplicas": -1})], "minReplicas"),
        ("options", [runtime(containers="server")], "spec.containers"),
        ("options", [config_map("servingruntimes-config", **{"override-config": "["})], "override"),
        ("render --gpus=1", [service()], "There is no runtime"),
        ("render --gpus=1", [runtime(name="a"), runtime(name="b")], "--runtime"),
        ("render --gpus=1 --resource=cpu", [runtime()], "gpuResources"),
    ],
)
def test_bad_input_is_one_line_that_names_the_field(command, objects, words):
    name, *args = command.split()
    result = run(name, objects, *args)

    assert result.exit_code == 2
    [line] = result.stderr.splitlines()
    assert words in line


def test_a_file_with_nothing_to_check_does_not_pass_in_silence():
    assert "no InferenceService to check" in run("check", [config_map("other")]).stderr


def test_the_webhook_needs_a_real_certificate():
    file = str(EXAMPLES / "README.md")
    result = CliRunner().invoke(main, ["serving", "webhook", "--cert", file, "--key", file])

    assert result.exit_code == 2
    assert "not a PEM certificate" in result.stderr
