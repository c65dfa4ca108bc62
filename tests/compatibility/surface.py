"""The public names that the code has today. Run this module to add the new ones to the list."""

import dataclasses
import inspect
import re
from pathlib import Path

import click
import yaml

from gpu_spawner import queue
from gpu_spawner.cli import main
from gpu_spawner.core.scheduling.endings import Cause
from gpu_spawner.demo.binaries import CHANNEL_VARIABLE
from gpu_spawner.formats import settings
from gpu_spawner.formats.appwrapper import crds
from gpu_spawner.hub import configure
from gpu_spawner.hub.traits import GPUSpawnerTraits
from tests.support.metrics import DERIVED, labels_by_series

LIST = Path(__file__).with_name("surface.txt")
VALUES = Path(__file__).parents[2] / "deploy" / "chart" / "values.yaml"


def listed():
    return set(LIST.read_text().splitlines())


def present():
    kinds = {
        "trait": GPUSpawnerTraits.class_own_traits(config=True),
        "setting": settings.KEYS,
        "command": _flags(main, "gpu-spawner"),
        "python": _python(),
        "outcome": [outcome.value for outcome in queue.Outcome],
        "state": [state.value for state in queue.State],
        "reason": [cause.value for cause in Cause],
        "variable": [CHANNEL_VARIABLE],
        "metric": _metrics(),
        "chart": _keys(yaml.safe_load(VALUES.read_text())),
        "chart-label": _chart_labels(),
        "object": _objects(),
    }
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names}


def _flags(command, path):
    yield path
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            yield from (f"{path} {flag}" for flag in option.opts + option.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _flags(command.get_command(context, name), f"{path} {name}")


def _python():
    yield from queue.__all__
    methods = [getattr(queue.Queue, n) for n in ("preview", "submit", "follow", "cancel", "usage")]
    for function in (configure, queue.connect, queue.explain, *methods):
        names = inspect.signature(function).parameters.keys() - {"self"}
        yield from (f"{function.__qualname__}({name})" for name in names)
    for record in (queue.Request, queue.Usage):
        yield from (f"{record.__name__}.{field.name}" for field in dataclasses.fields(record))
    members = {
        queue.Progress: (
            *("state", "reason", "message", "notice"),
            *("position", "starts_by", "expected"),
        ),
        queue.Usage: ("borrowed",),
        queue.Verdict: ("outcome",),
        queue.Outcome: ("refused",),
    }
    for owner, names in members.items():
        yield from (f"{owner.__name__}.{name}" for name in names if name in vars(owner))


def _metrics():
    for series, labels in labels_by_series().items():
        if series.endswith("_count") or not series.endswith(DERIVED):
            yield " ".join([series, *sorted(labels)])


def _keys(values, prefix=""):
    for key, value in values.items():
        yield prefix + key
        if isinstance(value, dict) and key != "resources":
            yield from _keys(value, f"{prefix}{key}.")


def _chart_labels():
    """The namespace label that the chart's policy selects by. No Python code reads it."""
    policy = (VALUES.parent / "templates" / "policy.yaml").read_text()
    return re.findall(r"(gpu-spawner/[\w-]+): ", policy)


def _objects():
    for crd in crds.manifests():
        for version in crd["spec"]["versions"]:
            name = f"{crd['spec']['group']}/{version['name']}/{crd['spec']['names']['kind']}"
            yield from _properties(version["schema"]["openAPIV3Schema"], name)


def _properties(schema, path):
    for name, inner in schema.get("items", schema).get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _properties(inner, f"{path}.{name}")


if __name__ == "__main__":
    LIST.write_text("".join(f"{name}\n" for name in sorted(listed() | present())))
