"""The `gpu-spawner` command."""

import click

from gpu_spawner.cli.crds import crds
from gpu_spawner.cli.demo import demo
from gpu_spawner.cli.dispatcher import dispatcher
from gpu_spawner.cli.serving import serving
from gpu_spawner.cli.simulate import simulate


@click.group(commands=[crds, demo, dispatcher, serving, simulate])
@click.version_option(package_name="gpu-spawner")
def main() -> None:
    """GPU capacity checks, a queue and team quotas for JupyterHub and KServe."""
