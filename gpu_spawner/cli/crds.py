"""`gpu-spawner crds`."""

import click

from gpu_spawner.formats.appwrapper.crds import text


@click.command()
def crds() -> None:
    """Print the built-in queue's CRDs, for `kubectl apply -f -`."""
    click.echo(text(), nl=False)
