import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.core.model.resources import POD_SLOT
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import FormatError, convert
from tests.support.records import GPU, amounts, node

HUGE = "hugepages-2Mi"


def read(**spec):
    return convert(spec, PodSpec, "spec").pod_set()


def asks(cpu):
    return {"resources": {"requests": {"cpu": cpu}}}


def sidecar(cpu):
    return asks(cpu) | {"restartPolicy": "Always"}


def limited(limits):
    return {"resources": {"limits": limits}}


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [{}]}, 0),
        ({"containers": [asks(1), asks(2)]}, 3),
        ({"containers": [limited({"cpu": 2})]}, 2),
        ({"containers": [{"resources": {"requests": {"cpu": 0}, "limits": {"cpu": 2}}}]}, 0),
        ({"initContainers": [asks(4), asks(3)], "containers": [asks(1)]}, 4),
        ({"initContainers": [sidecar(2)], "containers": [asks(1)]}, 3),
        ({"initContainers": [sidecar(2), asks(4)], "containers": [asks(1)]}, 6),
        ({"initContainers": [asks(4), sidecar(2)], "containers": [asks(1)]}, 4),
        ({"initContainers": [asks(4)], "containers": [asks(1)], "overhead": {"cpu": 1}}, 5),
        ({"containers": [asks(1)], **asks(4), "overhead": {"cpu": 1}}, 5),
        ({"containers": [asks(1)], **limited({"cpu": 4})}, 1),
        ({"containers": [{}], **limited({"cpu": 4})}, 4),
    ],
)
def test_the_effective_request_is_the_schedulers(spec, cpu):
    assert read(**spec).requests == amounts(cpu=cpu) + POD_SLOT


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=5), st.integers(0, 9))
def test_the_request_is_the_most_that_ever_runs_at_once(starters, main):
    steps = [*starters, (main, True)]
    moments = [
        cpu + sum(n for n, stays in steps[:at] if stays) for at, (cpu, _) in enumerate(steps)
    ]
    init = [sidecar(cpu) if stays else asks(cpu) for cpu, stays in starters]
    assert read(initContainers=init, containers=[asks(main)]).requests["cpu"] == max(moments) * 1000


def test_pod_level_resources_leave_gpus_to_the_containers():
    found = read(containers=[limited({GPU: 1})], resources={"requests": {"cpu": 2, GPU: 4}})
    assert found.requests == amounts(gpus=1, cpu=2) + POD_SLOT


def test_a_pod_level_limit_on_huge_pages_is_the_request_since_they_cannot_be_overcommitted():
    found = read(containers=[limited({HUGE: "2Mi"})], **limited({HUGE: "8Mi"}))
    assert found.requests[HUGE] == 8 * 2**20


def test_limits_are_counted_as_a_resource_quota_counts_them():
    overhead = {"cpu": 1, "memory": "1Gi"}
    found = read(containers=[limited({"cpu": 1})], **limited({"cpu": 4}), overhead=overhead)
    assert found.limits == amounts(cpu=5)


def test_an_amount_of_zero_asks_for_nothing():
    assert read(containers=[limited({GPU: 0})]).requests == POD_SLOT


def test_a_selector_and_required_affinity_both_apply():
    terms = [{"matchExpressions": [{"key": "generation", "operator": "Gt", "values": [3]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    placement = read(nodeSelector={"fast": True}, affinity={"nodeAffinity": required}).placement
    assert node(labels={"fast": "true", "generation": "4"}).accepts(placement)
    assert not node(labels={"fast": "true"}).accepts(placement)
    assert not node(labels={"generation": "4"}).accepts(placement)


def test_a_node_name_allows_only_that_node():
    placement = read(nodeName="a").placement
    assert [name for name in "ab" if node(name).accepts(placement)] == ["a"]


def test_only_claims_among_the_volumes_are_kept():
    volumes = [{"emptyDir": {}}, {"persistentVolumeClaim": {"claimName": "home"}}]
    assert read(volumes=volumes).claims == ("home",)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"containers": [{}, asks("lots")]}, "spec.containers[1].resources.requests.cpu"),
        (
            {"initContainers": [limited({GPU: 0.5})]},
            f"spec.initContainers[0].resources.limits.{GPU}",
        ),
        ({"overhead": {"memory": "-1"}}, "spec.overhead.memory"),
        ({"tolerations": "all"}, "spec.tolerations"),
    ],
)
def test_a_bad_value_names_its_field(spec, field):
    with pytest.raises(FormatError) as error:
        read(**spec)
    assert str(error.value).startswith(f"{field}: ")


def test_a_pod_that_waits_for_a_node_has_its_claims():
    spec = {"containers": [], "volumes": [{"persistentVolumeClaim": {"claimName": "home"}}]}
    assert PODS.from_json({"metadata": {"name": "p"}, "spec": spec}).mounts.claims == ("home",)
