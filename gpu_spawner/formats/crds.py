"""The built-in back end's CustomResourceDefinitions."""

from importlib.resources import files
from typing import Any

import yaml


def text() -> str:
    return (files(__package__) / "crds.yaml").read_text(encoding="utf-8")


def manifests() -> list[dict[str, Any]]:
    return list(yaml.safe_load_all(text()))
