"""What Knative accepts in a model, and when it makes a new revision or gives up on one."""

import base64
import json
from dataclasses import replace

import pytest

from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.kserve.inference_service import PROGRESS_DEADLINE, SERVICES
from gpu_spawner.formats.snapshot import build_snapshot
from gpu_spawner.queue.backends.builtin import Builtin
from gpu_spawner.serving.capacity import CapacityCheck
from gpu_spawner.serving.reviews import Reviewer, read_request
from tests.support.manifests import GPU, pod
from tests.support.serving import TOLERATION, completed, policy, runtime, service

SPOT = {"key": "spot", "operator": "Exists"}
STANDARD = {"serving.kserve.io/deploymentMode": "Standard"}
READY = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
NO_GPUS = {"key": f"{GPU}.present", "operator": "NotIn", "values": ["true"]}
IN_ZONE = {"key": "zone", "operator": "In", "values": ["a"]}


def preferring(*expressions):
    terms = [{"weight": 1, "preference": {"matchExpressions": [one]}} for one in expressions]
    return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}}


def mutated(new, old=None, runtimes=()):
    """The spec that would be stored."""
    request = {
        "uid": "1",
        "kind": {"kind": new["kind"]},
        "operation": "UPDATE" if old else "CREATE",
        "object": new,
        "oldObject": old,
    }
    review = read_request(json.dumps({"request": request}).encode())
    response = Reviewer(policy(*runtimes), lambda _: Builtin.capabilities).mutate(review)[
        "response"
    ]
    patch = json.loads(base64.b64decode(response["patch"])) if "patch" in response else []
    return next((step["value"] for step in patch if step["path"] == "/spec"), new["spec"])


def model(gpus=None, **predictor):
    return completed([], service(gpus, predictor=predictor))


@pytest.mark.parametrize("written", [service(1), service(0), runtime("1", 1), runtime("1", 0)])
def test_no_placement_is_written_into_a_parent(written):
    stored = json.dumps(mutated(written))
    assert "tolerations" not in stored
    assert "affinity" not in stored


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (model(1, tolerations=[SPOT, TOLERATION]), service(1, predictor={"tolerations": [SPOT]})),
        (model(1, tolerations=[TOLERATION]) | READY, service(1)),
        (model(affinity=preferring(IN_ZONE, NO_GPUS)), model(affinity=preferring(IN_ZONE))),
        (model(affinity=preferring(NO_GPUS)) | READY, service()),
        (model(1) | READY, service(1)),
    ],
)
def test_applying_an_unchanged_file_rolls_nothing(old, new):
    assert mutated(new, old) == old["spec"]


def test_nor_does_it_where_a_runtime_has_tolerations():
    written = runtime("1", 1, tolerations=[SPOT])
    old = written | {"spec": mutated(written) | {"tolerations": [SPOT, TOLERATION]}}
    assert mutated(written, old) == old["spec"]

    old = model(1, tolerations=[SPOT, TOLERATION]) | READY
    assert mutated(service(1), old, [written]) == old["spec"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (model(1, tolerations=[TOLERATION]), model(1), model(1)),
        (model(affinity=preferring(NO_GPUS)), model(), model()),
        (model(1, tolerations=[SPOT, TOLERATION]) | READY, model(1), model(1)),
        (model(1, tolerations=[TOLERATION]), model(tolerations=[TOLERATION]), model()),
        (model(affinity=preferring(NO_GPUS)), model(1, affinity=preferring(NO_GPUS)), model(1)),
    ],
)
def test_old_placement_goes_when_it_is_unwanted_or_wrong(old, new, expected):
    assert mutated(new, old) == expected["spec"]


def warnings(new, old=None, *, gpus, used):
    rules = policy(runtime("2"), nodes.manifest("gpu", gpus=gpus), pod("a", used, nodeName="gpu"))
    rules = replace(rules, capacity=CapacityCheck.of(build_snapshot(rules.source), now=0))
    finding = rules.judge_service(SERVICES.from_json(new), old and SERVICES.from_json(old))
    assert not finding.refusal
    return " ".join(finding.warnings)


@pytest.mark.parametrize(
    ("gpus", "used", "annotations", "expected"),
    [
        (2, 1, {}, "needs 2 GPUs while the old one holds 1. A rollout needs spare GPUs, and there"),
        (3, 2, {}, "too few are free"),
        (3, 1, {}, ""),
        (2, 1, STANDARD, ""),
    ],
)
def test_a_second_replica_is_a_whole_new_revision(gpus, used, annotations, expected):
    old, new = (
        completed([], service(1, predictor={"minReplicas": count}, annotations=annotations))
        for count in (1, 2)
    )
    found = warnings(new, old, gpus=gpus, used=used)
    assert expected in found if expected else not found


@pytest.mark.parametrize(
    ("fields", "used", "warned"),
    [
        ({}, 2, True),
        ({}, 1, False),
        ({"annotations": STANDARD}, 2, False),
        ({"annotations": {PROGRESS_DEADLINE: "2h"}}, 2, False),
        ({"predictor": {"annotations": {PROGRESS_DEADLINE: "2h"}}}, 2, False),
    ],
)
def test_a_model_that_must_wait_is_told_of_the_progress_deadline(fields, used, warned):
    found = warnings(completed([], service(1, **fields)), gpus=2, used=used)
    assert (PROGRESS_DEADLINE in found) == warned
