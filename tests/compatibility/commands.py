"""Running a command as a script would."""

import json

import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main


def on_files(command, *objects):
    """What `-o json` prints for these objects."""
    return _json([*command.split(), "-f", "-"], input=yaml.safe_dump_all(objects))


def on_cluster(command, cluster, **env):
    return _json(command.split(), env={"KUBECONFIG": str(cluster.kubeconfig), **env})


def _json(arguments, **options):
    result = CliRunner().invoke(main, [*arguments, "-o", "json"], catch_exceptions=False, **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
