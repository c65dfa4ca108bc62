"""The built-in back end's CustomResourceDefinitions."""

from importlib.resources import files
from typing import Any

import yaml

# Marks the CRDs as ours, and makes `kubectl get gpu-spawner` list every kind.
CATEGORY = "gpu-spawner"


def text() -> str:
    return (files(__package__) / "crds.yaml").read_text(encoding="utf-8")


def manifests() -> list[dict[str, Any]]:
    return list(yaml.safe_load_all(text()))
