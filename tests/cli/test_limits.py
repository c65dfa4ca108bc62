"""Input at each stated limit is read. Past it, one line says so, before anything is expanded."""

import json

import pytest
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.formats import yaml_text
from tests.support import serving
from tests.support.manifests import config_map, deployment, pod, wrapper


def simulate(path):
    return CliRunner().invoke(main, ["simulate", "-f", str(path)], catch_exceptions=False)


def nested(levels):
    """A wrapper whose deepest value lies this far down."""
    text = json.dumps(wrapper("w", config_map("c", deep="HERE")))
    return text.replace('"HERE"', "[" * (levels - 7) + "]" * (levels - 7))


def in_lists(levels):
    return '{"kind": "List", "items": [' * (levels // 2) + "]}" * (levels // 2)


def doubling(times):
    lines = (f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, times))
    return "\n".join(["kind: Other", "a0: &a0 [x, x]", *lines])


def copies_of_a_megabyte(count):
    return f"kind: Other\ntext: &text {'x' * 10**6}\ncopies: [{'*text, ' * count}]"


def items(count):
    return json.dumps(wrapper("w", *(config_map(f"c{n}") for n in range(count))))


def pods(count):
    halves = deployment("a", replicas=count // 2), deployment("b", replicas=count - count // 2)
    return json.dumps(wrapper("w", *halves))


def pod_sets(count):
    manifest = wrapper("w", config_map("c"))
    declared = [{"requests": {"cpu": n + 1}} for n in range(count)]
    manifest["spec"]["resources"]["GenericItems"][0]["custompodresources"] = declared
    return json.dumps(manifest)


def unused_entries(count):
    manifest = wrapper("w")
    manifest["spec"]["resources"]["GenericItems"][0]["custompodresources"] = [
        {"replicas": 0}
    ] * count
    return json.dumps(manifest)


def values(count):
    return json.dumps(wrapper("w", config_map("c", many=[{}] * count)))


def replicas(count):
    return json.dumps(wrapper("w", deployment("d", replicas=count)))


@pytest.mark.parametrize(
    ("content", "suffix", "most", "too_many", "words"),
    [
        (nested, "yaml", 100, [101, 900], "nests more than 100 levels"),
        (nested, "json", 100, [101, 900, 100_000], "nests more than 100 levels"),
        (in_lists, "json", 100, [102, 900], "nests more than 100 levels"),
        (doubling, "yaml", 15, [40], "aliases add more than 1,000,000"),
        (copies_of_a_megabyte, "yaml", 99, [100, 100_000], "aliases add more than 1,000,000"),
        (items, "json", 100, [101], "must list 1 to 100 objects"),
        (pod_sets, "json", 100, [101], "Use at most 100, with replicas"),
        (unused_entries, "json", 100, [101], "Use at most 100, with replicas"),
        (values, "json", 49_900, [50_000, 400_000], "more than 50,000 values"),
        (pods, "json", 10_000, [10_001], "10,001 pods in all. Use at most 10,000"),
        (replicas, "json", 10_000, [10_001, 2**63], "spec.replicas"),
    ],
)
def test_the_limits_on_a_file(tmp_path, content, suffix, most, too_many, words):
    path = tmp_path / f"input.{suffix}"
    path.write_text(content(most))
    assert simulate(path).exit_code == 0

    for count in too_many:
        path.write_text(content(count))
        result = simulate(path)
        assert result.exit_code == 2
        [line] = result.stderr.splitlines()
        assert words in line
        assert path.name in line


def test_an_alias_that_holds_itself_is_refused(tmp_path):
    (path := tmp_path / "loop.yaml").write_text("&loop [*loop]")
    assert "aliases add more than" in simulate(path).stderr


def test_yaml_with_too_many_values_is_pointed_to_json(tmp_path, monkeypatch):
    monkeypatch.setattr(yaml_text, "MAX_VALUES", 1000)
    for name in ("input.yaml", "input.json"):
        (tmp_path / name).write_text(values(1000))
    assert "more than 1,000 values" in simulate(tmp_path / "input.yaml").stderr
    assert simulate(tmp_path / "input.json").exit_code == 0


@pytest.mark.parametrize(
    ("suffix", "cpu"),
    [("json", r'"\ud800"'), ("yaml", "0x" + "f" * 5000), ("yaml", ".nan")],
    ids=["half a character", "huge", "nan"],
)
def test_a_quantity_that_json_cannot_hold_is_named(tmp_path, suffix, cpu):
    text = json.dumps(wrapper("w", pod("p", cpu="HERE"))).replace('"HERE"', cpu)
    (path := tmp_path / f"input.{suffix}").write_text(text)
    result = simulate(path)
    assert result.exit_code == 2
    assert "containers[0].resources.limits.cpu" in result.stderr


def test_a_file_is_read_no_further_than_its_limit(tmp_path):
    with (path := tmp_path / "sparse.yaml").open("wb") as file:
        file.truncate(2**36)
    result = simulate(path)
    assert result.exit_code == 2
    assert "sparse.yaml: it is larger than 128 MiB" in result.stderr


@pytest.mark.parametrize(
    ("field", "service"),
    [
        ("spec.canary", lambda n: serving.service(canary=[{"predictor": {}}] * n)),
        (
            "spec.predictor.containers",
            lambda n: serving.service(predictor={"containers": [serving.container()] * n}),
        ),
    ],
)
def test_the_limits_on_a_model(field, service):
    assert serving.run("check", [serving.runtime(), service(100)]).exit_code == 0
    result = serving.run("check", [serving.runtime(), service(101)])
    assert result.exit_code == 2
    assert f"{field}: Expected `array` of length <= 100" in result.stderr
