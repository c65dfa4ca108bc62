"""`gpu-spawner demo`: the whole product on one machine."""

import contextlib
import logging
import math
import os
import shlex
import signal
import sys
import time
from datetime import UTC, tzinfo
from pathlib import Path

import click

from gpu_spawner.cli.inputs import own_zone
from gpu_spawner.demo.errors import BadInputError, DemoError, require_extra, require_linux
from gpu_spawner.formats.times import check_zone, parse_seconds, parse_zone

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_WELCOME = """
The demo is ready.

  Address     {url}
  User        any name (admin is the hub's admin)
  Password    {password}
  Prometheus  {prometheus}
  Hub's log   {log}
{things_to_try}
Background jobs are on. In a terminal in JupyterLab, try this, and see it on the hub's home page:

  gpu run --gpus 1 -- sleep 60

There is no isolation: notebooks run as you, on this machine. The GPUs are only numbers.
Press Ctrl-C to stop."""

_IN_THE_DEPARTMENT = """
Three labs and a class share 40 GPUs and a pool. The class has {class_size} A10s reserved each week.
Its first lesson begins at {opens:%H:%M %Z}, in about {minutes} minutes.
Log in as each of these, in a private window or after logging out:

  admin      Open GPUs to see the labs' jobs, who borrows, who waits, and the reservation.
             The jobs that are in its way are stopped just before {opens:%H:%M}, and queued again.
  student1   From {opens:%H:%M}, choose 1 A10 and press Start. You go ahead of the labs' jobs.
             The class is student1 to student{class_size}. Unused A10s go back after 15 minutes.
  vision1    During the lesson, ask for 1 A100. Robotics has borrowed some, so one of its jobs
             is warned, and you start a minute later. speech1 and robotics1 are in the other labs.
  vision2    See a background job running on the home page. speech1 has an array of 20 that waits.
  any name   During the lesson, start on a T4, or on an L40S and watch a machine come for it.
             {kubectl} get machinesets --watch

For a small cluster with no teams or work, which the guides build on, run the demo with --empty.
"""

_IN_THE_EMPTY_CLUSTER = """
Four things to try:

  1. Log in, choose 4 GPUs and start your server. In a private window, log in under another name
     and ask for 4 too. That server waits in the queue, and starts when you stop the first.
  2. Start a server on an L40S, and watch a machine come for it. Stop it, and the machine goes.
     {kubectl} get machinesets --watch
  3. Deploy two models on a runtime that allows 2 GPUs. One asks for 3 and is refused.
     {kubectl} apply -f {models}
  4. Make your GPU look busy, in a terminal in JupyterLab, and watch it on the hub's GPUs page.
     touch ~/gpu-busy
"""


@click.command()
@click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path),
    default=".demo",
    show_default=True,
    help="Where to keep notebooks, logs and demo.json.",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=8000,
    show_default=True,
    help="The hub's port, on 127.0.0.1.",
)
@click.option("--no-browser", is_flag=True, help="Do not open the hub in a browser.")
@click.option(
    "--department/--empty",
    "with_department",
    default=False,
    help="Start with three labs and a class at work, or (the default) with no teams and no work.",
)
@click.option(
    "--idle-timeout",
    type=lambda text: math.ceil(parse_seconds(text)),
    metavar="SECONDS",
    help="Warn and then stop a server whose GPU is idle this long, such as 10m, while somebody "
    "waits. 0 is never, which is the default except in the department.",
)
@click.option(
    "--config",
    "config_files",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE.py",
    help="JupyterHub config to load after the demo's own. May be repeated.",
)
def demo(
    directory: Path,
    port: int,
    no_browser: bool,
    with_department: bool,
    idle_timeout: int | None,
    config_files: tuple[Path, ...],
) -> None:
    """Run a hub on a local Kubernetes with made-up GPUs. Needs no Docker, root or cluster."""
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for number in _STOP_SIGNALS:
                signal.signal(number, _interrupt)
            require_linux()
            require_extra()
            _show_progress()
            _serve(
                directory,
                port,
                idle_timeout,
                config_files,
                with_department=with_department,
                open_browser=not no_browser,
            )
    except DemoError as error:
        click.echo(f"Error: {error}", err=True)
        # All is cleaned up. Just after a failed download, rattler's threads may still be calling
        # into Python, and would abort an interpreter that was shutting down in the usual way.
        os._exit(2 if isinstance(error, BadInputError) else 1)


def _serve(
    directory: Path,
    port: int,
    idle_timeout: int | None,
    config_files: tuple[Path, ...],
    *,
    with_department: bool,
    open_browser: bool,
) -> None:
    # Imported late: the other commands must work without the demo extra.
    from gpu_spawner.demo import deployment
    from gpu_spawner.demo.department import Department

    department = Department(zone=_zone()) if with_department else None
    with deployment.run(directory, port, idle_timeout, config_files, department) as running:
        hub, plane = running.hub, running.plane
        kubectl = shlex.join([str(plane.kubectl), "--kubeconfig", str(plane.kubeconfig)])
        if department and running.first_window:
            things_to_try = _IN_THE_DEPARTMENT.format(
                class_size=department.class_size,
                opens=running.first_window,
                minutes=round((running.first_window.timestamp() - time.time()) / 60),
                kubectl=kubectl,
            )
        else:
            models = shlex.quote(str(running.models))
            things_to_try = _IN_THE_EMPTY_CLUSTER.format(kubectl=kubectl, models=models)
        click.echo(
            _WELCOME.format(
                url=hub.url,
                password=hub.password,
                prometheus=running.prometheus.url,
                log=hub.log,
                things_to_try=things_to_try,
            )
        )
        if open_browser:
            click.launch(hub.url)
        running.supervise()


def _zone() -> tzinfo:
    """Return this machine's time zone, or UTC if it has no name that a reservation could use."""
    try:
        check_zone("now", zone := parse_zone(own_zone()), weekly=True, now=time.time())
    except ValueError:
        return UTC
    return zone


def _show_progress() -> None:
    log = logging.getLogger("gpu_spawner.demo")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    log.propagate = False


def _interrupt(_number: int, _frame: object) -> None:
    # A second signal must not cut the clean-up short.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
