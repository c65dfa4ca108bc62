import pytest

from gpu_spawner.core.model.settings import WORKLOAD_KINDS, NamespaceRule, Settings
from gpu_spawner.formats.settings import SETTINGS
from tests.support import manifests


def read(**values):
    return SETTINGS.from_json(manifests.settings(**values))


@pytest.mark.parametrize(
    ("values", "fields"),
    [
        ({"keepRoomAfter": ""}, {}),
        ({"keepRoomAfter": "1h30m"}, {"keep_room_after": 5400}),
        ({"placement": "Scheduler"}, {"placement": "scheduler"}),
        ({"modelOrder": "[Tesla-T4, 4090]"}, {"model_order": ("Tesla-T4", "4090")}),
        ({"modelOrder": "Tesla-T4, NVIDIA-L4"}, {"model_order": ("Tesla-T4", "NVIDIA-L4")}),
        ({"unschedulableTimeout": "45s"}, {"unschedulable_timeout": 45}),
        ({"timeLimit": "28800"}, {"time_limit": 28800}),
        ({"teamTimeLimits": "{a: 1h, b: 1800}"}, {"team_time_limits": {"a": 3600, "b": 1800}}),
        ({"timeLimit": "0:30:00"}, {"time_limit": 1800}),
        (
            {"teamTimeLimits": "{a: 2 hours, b: 1-02:00:00, c: 0}"},
            {"team_time_limits": {"a": 7200, "b": 93600, "c": 0}},
        ),
        ({"allowedKinds": "[a.io/v1/Run]"}, {"allowed_kinds": WORKLOAD_KINDS | {"a.io/v1/Run"}}),
        (
            {"namespaces": "lab: {teams: [a, 7], maxPriority: 0}"},
            {"namespaces": {"lab": NamespaceRule(("a", "7"), 0)}},
        ),
        (
            {"namespaces": "lab: {teams: 'a, b'}"},
            {"namespaces": {"lab": NamespaceRule(("a", "b"))}},
        ),
    ],
)
def test_a_key_sets_its_own_field_alone(values, fields):
    assert read(**values) == Settings(**fields)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("keepRoomAftr", "1m", 'Did you mean "keepRoomAfter"?'),
        ("keepRoomAfter", "soon", "not a length of time"),
        ("timeLimit", "8", "Write 8h, 8m or 8s."),
        ("timeLimit", "1:30", "Write 1h30m or 1m30s."),
        ("teamTimeLimits", "{vision: 72:00}", "Write 72h00m"),
        ("placement", "schedular", 'Did you mean "scheduler"?'),
        ("placement", "off", "Use one of: pack, scheduler."),
        ("modelOrder", "[a, b, a]", '"a" is listed twice'),
        ("modelOrder", "[Tesla T4]", "such as Tesla-T4"),
        ("modelOrder", "{Tesla-T4: 1}", "write a list"),
        ("allowedKinds", "PyTorchJob", "has no API version"),
        ("namespaces", "lab: {team: a}", "unknown field `team`"),
        ("runtimeClassName", "NVIDIA GPU", "cannot be the name of a RuntimeClass"),
        ("namespaces", "lab: [", "not valid YAML"),
    ],
)
def test_a_bad_key_is_reported_and_the_others_still_apply(key, value, words):
    settings = read(machineTimeout="1m", **{key: value})
    assert f"data.{key}: " in settings.fault
    assert words in settings.faults[key]
    assert settings.machine_timeout == 60


def test_a_namespaces_own_rule_comes_before_the_wildcard():
    settings = read(namespaces="{'*': {teams: [guest]}, lab: {}}")
    assert (settings.rule_for("lab").teams, settings.rule_for("other").teams) == ((), ("guest",))
