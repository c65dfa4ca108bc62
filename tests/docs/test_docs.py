import io
import re
from pathlib import Path

import pytest
from traitlets.config import Config

from gpu_spawner.formats.files import Files, read_documents
from gpu_spawner.formats.settings import KEYS
from gpu_spawner.formats.snapshot import build_snapshot
from gpu_spawner.hub import GPUSpawner
from tests.docs import traits

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("serving/*.md")])


def examples(language, having=""):
    return [
        pytest.param(block, id=page.name)
        for page in PAGES
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        if re.search(having, block)
    ]


def test_the_reference_has_every_setting():
    text = traits.PAGE.read_text()
    assert text == traits.page(), "run: python -m tests.docs.traits"
    assert [key for key in KEYS if f"| `{key}` |" not in text] == []


@pytest.mark.parametrize("block", examples("yaml"))
def test_yaml_examples_can_be_read(block):
    documents = read_documents("example", io.BytesIO(block.encode()))
    assert documents
    assert not build_snapshot(Files(documents)).forest.problems


@pytest.mark.parametrize("block", examples("python", having=r"\bc[.)]"))
def test_config_examples_run_and_name_real_settings(block):
    c = Config()
    exec(block, {"c": c})
    assert c
    assert c.GPUSpawner.keys() <= GPUSpawner.class_traits(config=True).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]+)', page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
