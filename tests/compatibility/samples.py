"""The objects that a release stored."""

from pathlib import Path

import yaml


def stored(kind, name, file="format-1.yaml"):
    objects = yaml.load_all(Path(__file__).with_name(file).read_text(), yaml.CSafeLoader)
    return next(one for one in objects if (one["kind"], one["metadata"]["name"]) == (kind, name))
