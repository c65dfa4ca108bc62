"""The `gpu-spawner` command."""

import logging

import click

from gpu_spawner.cli.controls import extend, hold, promote, resume
from gpu_spawner.cli.crds import crds
from gpu_spawner.cli.demo import demo
from gpu_spawner.cli.dispatcher import dispatcher
from gpu_spawner.cli.doctor import doctor
from gpu_spawner.cli.history import erase, usage
from gpu_spawner.cli.output import escape_standard_streams
from gpu_spawner.cli.reserve import reserve
from gpu_spawner.cli.serving import serving
from gpu_spawner.cli.simulate import replay, simulate
from gpu_spawner.cli.status import explain, status


@click.group(
    commands=[
        crds,
        demo,
        dispatcher,
        doctor,
        erase,
        explain,
        extend,
        hold,
        promote,
        replay,
        reserve,
        resume,
        serving,
        simulate,
        status,
        usage,
    ],
    # Or, in a pipe, click would drop a name's escape sequences before they can be shown.
    context_settings={"color": True},
)
@click.version_option(package_name="gpu-spawner")
def main() -> None:
    """GPU capacity checks, a queue and team quotas for JupyterHub and KServe."""
    # A command says what is wrong once, in its own words. Those that run as servers turn logs on.
    logging.getLogger("gpu_spawner").addHandler(logging.NullHandler())
    escape_standard_streams()
