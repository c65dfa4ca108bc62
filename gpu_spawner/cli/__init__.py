"""The `gpu-spawner` command."""

import logging
from importlib import import_module
from typing import Any

import click

from gpu_spawner.cli.output import BadInput, escape_standard_streams
from gpu_spawner.formats.kind import FormatError

# The module in this package that defines each command.
_MODULES = {
    "budget": "budget",
    "crds": "crds",
    "demo": "demo",
    "dispatcher": "dispatcher",
    "doctor": "doctor",
    "serving": "serving",
    "explain": "explain",
    "status": "status",
    **dict.fromkeys(["promote", "hold", "resume", "extend", "reserve"], "controls"),
    **dict.fromkeys(["simulate", "replay"], "simulate"),
    **dict.fromkeys(["usage", "erase"], "history"),
}


class _LazyGroup(click.Group):
    """Imports a command when it is asked for, so that none pays for the others' libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For a mistyped name, click makes its suggestion from the commands that it has been given.
        for name in [cmd_name] if cmd_name in _MODULES else _MODULES:
            self.add_command(getattr(import_module(f"{__name__}.{_MODULES[name]}"), name))
        return super().get_command(ctx, cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FormatError as error:
            raise BadInput(str(error)) from None


# Without `color`, click would drop a name's escape sequences in a pipe before they can be shown.
@click.group(cls=_LazyGroup, context_settings={"color": True})
@click.version_option(package_name="gpu-spawner")
def main() -> None:
    """GPU capacity checks, a queue and team quotas for JupyterHub and KServe."""
    # A command says what is wrong once, in its own words. Those that run as servers turn logs on.
    logging.getLogger("gpu_spawner").addHandler(logging.NullHandler())
    escape_standard_streams()
