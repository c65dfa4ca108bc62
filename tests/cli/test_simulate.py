import json

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.support import manifests
from tests.support.manifests import GPU, pod, wrapper

NODE = nodes.manifest("gpu", gpus=2)
OBJECTS = [NODE, wrapper("two", gpus=2), wrapper("one"), wrapper("three", gpus=3)]
EXPECTED = {"two": "starts-now", "one": "waits-for-capacity", "three": "never-fits"}
CLEAN = yaml.safe_dump_all(OBJECTS)


def run(content, *args):
    content = yaml.safe_dump_all(content) if isinstance(content, list) else content
    return CliRunner().invoke(main, ["simulate", "-f", "-", *args], input=content)


def outcomes(content, *args):
    result = run(content, "-o", "json", *args)
    assert result.exit_code == 0, result.output
    return {row["name"]: row["outcome"] for row in json.loads(result.stdout)}


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="documents"),
        pytest.param(f"# note\n---\n---\n{CLEAN}\n---\n", id="empty documents"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), id="Notepad"),
        pytest.param(CLEAN.encode("utf-16"), id="PowerShell"),
        pytest.param(CLEAN.replace("labels: {}", "labels:"), id="blank fields"),
        pytest.param(CLEAN.replace("'2'", "2").replace("'True'", "True"), id="no quotes"),
        pytest.param(json.dumps({"kind": "List", "items": OBJECTS}, indent="\t"), id="JSON List"),
        pytest.param(json.dumps(OBJECTS), id="JSON array"),
        pytest.param(
            CLEAN.replace("mcad.ibm.com", "workload.codeflare.dev"), id="MCAD's later group"
        ),
    ],
)
def test_wrappers_are_submitted_in_order_however_the_file_is_written(content):
    assert outcomes(content) == EXPECTED


def test_several_files_may_follow_one_option(tmp_path):
    for index, found in enumerate(OBJECTS):
        (tmp_path / f"{index}.yaml").write_text(yaml.safe_dump(found))
    files = sorted(map(str, tmp_path.iterdir()))
    result = CliRunner().invoke(main, ["simulate", "-f", *files, "-o", "json"])
    assert [row["outcome"] for row in json.loads(result.stdout)] == list(EXPECTED.values())


def test_a_json_file_may_have_any_escape(tmp_path):
    (tmp_path / "all.json").write_text(json.dumps([NODE, wrapper("a", annotations={"x": "🙂"})]))
    result = CliRunner().invoke(main, ["simulate", "-f", str(tmp_path / "all.json")])
    assert "starts-now" in result.stdout


def test_a_mistyped_kind_does_not_go_unmentioned():
    assert "passed over: Nodes" in run([NODE | {"kind": "Nodes"}, wrapper("one")]).stderr


def test_bound_pods_take_room():
    assert outcomes([NODE, pod("squatter", 2, nodeName="gpu"), wrapper("one")]) == {
        "one": "waits-for-capacity"
    }


def test_the_settings_add_resource_names():
    custom = yaml.safe_dump(wrapper("one")).replace(GPU, "example.com/card")
    node = yaml.safe_dump(nodes.manifest("cpu"))
    settings = yaml.safe_dump(manifests.settings(gpuResources="[example.com/card]"))
    assert outcomes(f"{node}---\n{custom}") == {"one": "never-fits"}
    assert outcomes(f"{node}---\n{custom}---\n{settings}") == {"one": "no-gpus"}


def test_the_table_shows_names_as_text():
    result = run([NODE, wrapper("[bold]x", pod("x"))])
    assert result.stdout.split()[:5] == ["NAME", "OUTCOME", "MESSAGE", "[bold]x", "starts-now"]


def test_a_row_is_one_line_in_a_pipe():
    rows = run(OBJECTS).stdout.splitlines()[1:]
    assert dict(row.split()[:2] for row in rows) == EXPECTED


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            CLEAN.replace("memory: 64Mi", "memory: 64MB", 1),
            "document 2 (AppWrapper two): spec.resources.GenericItems[0].generictemplate.spec."
            'containers[0].resources.limits.memory: "64MB" is not a quantity. Write one such as',
        ),
        ([nodes.manifest("n", cpu="lots")], 'document 1 (Node n): status.capacity.cpu: "lots"'),
        ([wrapper("w", priority="high")], "(AppWrapper w): spec.priority: Expected `int`"),
        ([wrapper("w", gpus=0.5)], "Devices cannot be split"),
        ([manifests.settings(poolComplete="true")], 'Did you mean "poolsComplete"?'),
        ([manifests.subtree("s", {"a": "two"})], "(QuotaSubtree s): spec.children[0].quotas"),
        ("metadata: {name: x}", "document 1: kind is missing"),
        ("kind: Node\n  apiVersion: v1", "line 2, column 13: not valid YAML"),
        (b"kind: \xff", "not valid YAML"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_document_and_field(content, words):
    result = run(content)
    assert result.exit_code == 2
    assert words in result.stderr
    assert len(result.stderr.splitlines()) == 1
