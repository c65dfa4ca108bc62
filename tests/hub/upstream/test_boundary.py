"""Upstream's private parts are used only in `hub/upstream`.

import-linter holds the imports to that. This holds the attributes, which need no import.
"""

import ast
from pathlib import Path

import gpu_spawner.hub

HUB = Path(gpu_spawner.hub.__file__).parent
# These lead to the hub's database, application or proxy, or to KubeSpawner's watches.
INTERNALS = {"app", "db", "pod_reflector", "proxy", "reflectors", "tornado_application"}


def is_private(node):
    owner = ast.unparse(node.value)
    if node.attr.startswith("_") and not node.attr.endswith("__"):
        return owner not in ("self", "cls")
    if node.attr == "settings":
        return owner == "self" or owner.endswith("handler")
    return node.attr in INTERNALS or node.attr.startswith("orm_")


def test_no_other_module_reaches_into_upstream():
    found = [
        f"{path.relative_to(HUB)}:{node.lineno}: {ast.unparse(node)}"
        for path in HUB.rglob("*.py")
        if not path.is_relative_to(HUB / "upstream")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and is_private(node)
    ]
    assert found == []
