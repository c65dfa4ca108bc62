"""What the chart renders, with no cluster."""

import importlib
import json
import pkgutil
import re
from importlib.metadata import version

import pytest
import yaml

from gpu_spawner import formats
from gpu_spawner.core.model import gpus
from gpu_spawner.core.model import settings as core_settings
from gpu_spawner.formats.appwrapper import crds
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.settings import SETTINGS
from gpu_spawner.formats.snapshot import KINDS
from gpu_spawner.serving.registration import configurations
from tests.deploy import webhooks
from tests.deploy.helm import CHART, IMAGE, HelmError, helm, render

HUB = {"hubs": [{"namespace": "hub"}]}
EVERYTHING = HUB | {
    "dispatcher": {"namespaces": ["models"], "scaleUp": True, "reclaim": True},
    "webhook": {"enabled": True},
    "settings": {
        "timeLimit": "8h",
        "poolsComplete": True,
        "teamTimeLimits": "vision: 1h\nstaff: 0",
        "gpuResources": "[example.com/card]",
        "namespaces": {"models": {"teams": ["vision"], "maxPriority": 1_000_000}},
    },
}
READS = {"get", "list", "watch"}


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


def rules(objects, *roles):
    return [rule for role in roles for rule in objects["ClusterRole", role]["rules"]]


def writable_everywhere(objects):
    bound = [one["roleRef"]["name"] for (k, _), one in objects.items() if k == "ClusterRoleBinding"]
    writes = [rule for rule in rules(objects, *bound) if not READS.issuperset(rule["verbs"])]
    return {resource for rule in writes for resource in rule["resources"]}


def test_it_passes_helms_own_checks_and_has_the_packages_version():
    assert "0 chart(s) failed" in helm(
        "lint", "--strict", "--kube-version=1.34.0", CHART, values=IMAGE | EVERYTHING
    )
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("gpu-spawner")


def test_its_crds_are_the_packages():
    assert list(filter(None, yaml.safe_load_all(helm("show", "crds", CHART)))) == crds.manifests()


def test_its_webhooks_are_the_packages(everything):
    assert webhooks.FILE.read_text() == webhooks.text(), "run: python -m tests.deploy.webhooks"
    client = {
        "service": {"namespace": "queue", "name": "gpu-spawner-webhook"},
        "caBundle": everything["Secret", "gpu-spawner-webhook"]["data"]["ca.crt"],
    }
    dispatcher = "system:serviceaccount:queue:gpu-spawner-dispatcher"
    for expected in configurations(client, "queue", [dispatcher]):
        assert everything[expected["kind"], "gpu-spawner"]["webhooks"] == expected["webhooks"]


def test_its_policy_is_left_out_where_kueue_or_mcad_makes_the_pods():
    key = "ValidatingAdmissionPolicy", "gpu-spawner"
    assert key in render(HUB)
    assert key not in render(HUB | {"dispatcher": {"replicas": 0}})


def test_its_policy_knows_the_same_gpus_as_the_package(everything):
    variables = everything["ValidatingAdmissionPolicy", "gpu-spawner"]["spec"]["variables"]
    found = {variable["name"]: variable["expression"] for variable in variables}
    assert tuple(json.loads(found["gpuPrefixes"])) == gpus._KNOWN_GPUS
    assert tuple(json.loads(found["notGpuSuffixes"])) == gpus._NOT_GPUS


def test_it_checks_authors_for_the_packages_kinds_wherever_our_dispatcher_runs():
    key = "ValidatingAdmissionPolicy", "gpu-spawner-authors"
    checks = " ".join(one["expression"] for one in render(HUB)[key]["spec"]["validations"])
    assert set(re.findall(r'"(\S+)" in variables.kinds', checks)) == core_settings.WORKLOAD_KINDS
    assert key not in render(HUB | {"dispatcher": {"replicas": 0}})
    assert key not in render(HUB | {"policy": {"checkAuthors": False}})


def test_values_become_the_shared_settings(everything):
    settings = SETTINGS.from_json(everything["ConfigMap", "gpu-spawner"])
    assert not settings.faults
    assert (settings.time_limit, settings.pools_complete) == (8 * 3600, True)
    assert settings.team_time_limits == {"vision": 3600, "staff": 0}
    assert settings.gpu_resources == ("example.com/card",)
    assert settings.rule_for("models") == core_settings.NamespaceRule(("vision",), 1_000_000)


def test_the_roles_read_every_kind_that_the_package_watches_and_no_other(everything):
    modules = pkgutil.walk_packages(formats.__path__, f"{formats.__name__}.")
    members = [one for m in modules for one in vars(importlib.import_module(m.name)).values()]
    kinds = [*KINDS, *(one for one in members if isinstance(one, Kind))]
    granted = {
        (group, resource, name)
        for rule in rules(everything, "gpu-spawner-reader", "gpu-spawner-webhook")
        if rule["verbs"] == ["list", "watch"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }
    assert granted == {(kind.resource.group, kind.resource.plural, kind.name) for kind in kinds}


def test_only_scaling_brings_the_right_to_change_nodes_and_pools(everything):
    reports = {"events", "quotasubtrees/status"}
    scaling = {"nodes", "machines", "machinesets", "machinedeployments"}
    assert writable_everywhere(render(HUB)) == reports
    serving = {"resourceclaimtemplates"}
    assert writable_everywhere(everything) == reports | scaling | serving


@pytest.mark.parametrize("dispatcher", [{"enabled": False}, {"replicas": 0}])
def test_with_no_dispatcher_of_its_own_it_needs_no_image(dispatcher):
    objects = render(HUB | {"dispatcher": dispatcher, "image": {"repository": ""}})
    assert "Deployment" not in {kind for kind, _ in objects}


def test_values_become_the_dispatchers_flags(everything):
    pod = everything["Deployment", "gpu-spawner-dispatcher"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["args"][3:] == [
        *("--namespace=models", "--namespace=hub"),
        *("--scale-up", "--reclaim", "--reclaim-notice=60"),
    ]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (HUB | {"image": {"repository": ""}}, "Set image.repository"),
        (HUB | {"dispatcher": {"scaleup": True}}, "scaleup"),
        (HUB | {"webhook": {"enabled": True}}, "dispatcher.namespaces"),
        ({"dispatcher": {"namespaces": ["queue"]}}, "the queue's own namespace"),
        ({}, "would serve no namespace"),
        ({"dispatcher": {"enabled": False, "namespaces": ["a"]}}, "exactly one hub"),
    ],
)
def test_a_bad_value_is_named(values, named):
    with pytest.raises(HelmError, match=named):
        render(values)
