"""Moving a pod's variables to a Secret changes no value, and leaves no secret behind."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_spawner.demo.stand_ins.containers import expand
from gpu_spawner.hub.pod.secret import extract

TOKEN = "0123abcd"
SUPPLIED = {"DB_SERVICE_HOST": "10.96.0.7", "site.db": "sales"}


def pod_with(*values):
    env = [{"name": f"v{index}", "value": value} for index, value in enumerate(values)]
    source = {"prefix": "site.", "configMapRef": {"name": "site"}}
    return {"spec": {"containers": [{"env": env, "envFrom": [source]}]}}


def seen(pod, secret):
    env = dict(SUPPLIED)
    for variable in pod["spec"]["containers"][0]["env"]:
        if "value" in variable:
            env[variable["name"]] = expand(variable["value"], env)
        else:
            env[variable["name"]] = secret[variable["valueFrom"]["secretKeyRef"]["key"]]
    return {name: value for name, value in env.items() if name.startswith("v")}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("hunter2@$(DB_SERVICE_HOST)/$(site.db)?hunter2", "hunter2@10.96.0.7/sales?hunter2"),
        ("$(v0):hunter2", "first:hunter2"),
        (f"$(v0)?token={TOKEN}", f"first?token={TOKEN}"),
        ("hunter2$(UNSET)", "hunter2$(UNSET)"),
        ("$$(v0)hunter2$$$(v0)", "$(v0)hunter2$first"),
        ("pa$(hunter2)ss", "pa$(hunter2)ss"),
        ("$(login -p hunter2 $$)", "$(login -p hunter2 $$)"),
    ],
)
def test_references_work_and_the_text_around_them_is_hidden(value, expected):
    pod = pod_with("first", value)
    secret = extract(pod, "ada.env", TOKEN)
    assert seen(pod, secret)["v1"] == expected
    assert "hunter2" not in json.dumps(pod)
    assert TOKEN not in json.dumps(pod)


WORDS = ["$", "(", ")", "x", "v0", "$(v0)", "$(v1)", "$(site.db)", "$(DB_SERVICE_HOST)", "$(UNSET)"]


@given(st.lists(st.lists(st.sampled_from(WORDS)).map("".join), min_size=3, max_size=3))
def test_a_container_sees_what_it_would_in_a_plain_pod(values):
    pod = pod_with(*values)
    secret = extract(pod, "ada.env", TOKEN)
    assert seen(pod, secret) == seen(pod_with(*values), {})
