"""`gpu-spawner serving webhook`, and the configuration that points the API server at it."""

import asyncio
import base64
from pathlib import Path
from typing import IO

import click
import yaml

from gpu_spawner.cli.errors import BadInput, cannot_listen, one_line_errors
from gpu_spawner.cli.output import log_as
from gpu_spawner.formats.kind import Json
from gpu_spawner.serving.certificate import Certificate
from gpu_spawner.serving.registration import configurations
from gpu_spawner.serving.webhook import serve

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option("--cert", type=_FILE, required=True, help="PEM. It is reloaded when it changes.")
@click.option("--key", type=_FILE, required=True)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(1, 65535), default=8443, show_default=True)
def webhook(cert: Path, key: Path, host: str, port: int) -> None:
    """Serve the admission webhook."""
    log_as("webhook")
    try:
        certificate = Certificate(cert, key)
    except OSError as error:
        raise BadInput(
            f"{cert} and {key} are not a PEM certificate and its key ({error})."
        ) from None
    try:
        with one_line_errors():
            asyncio.run(serve(host, port, certificate))
    except OSError as error:
        raise cannot_listen(host, port, error) from None


@click.command("webhook-config")
@click.option("--namespace", required=True, help="The webhook's own, which is never reviewed.")
@click.option("--ca", type=click.File("rb"), required=True, help="What signed its certificate.")
@click.option("--url", help="Where it is, if not behind the Service gpu-spawner-webhook.")
@click.option(
    "--dispatcher",
    "dispatchers",
    multiple=True,
    metavar="USER",
    help="Who may lift gates. By default, the service account gpu-spawner-dispatcher.",
)
def webhook_config(
    namespace: str, ca: IO[bytes], url: str | None, dispatchers: tuple[str, ...]
) -> None:
    """Print the webhook configurations, for `kubectl apply -f -`."""
    client: Json = (
        {"url": url}
        if url
        else {"service": {"namespace": namespace, "name": "gpu-spawner-webhook"}}
    )
    client["caBundle"] = base64.b64encode(ca.read()).decode()
    users = dispatchers or [f"system:serviceaccount:{namespace}:gpu-spawner-dispatcher"]
    click.echo(
        yaml.safe_dump_all(configurations(client, namespace, users), sort_keys=False), nl=False
    )
