"""Running `gpu-spawner` as an admin in Berlin would, and reading the Events that follow."""

from click.testing import CliRunner

from gpu_spawner.cli import main
from tests.support.waiting import eventually


def run(cluster, command, *more):
    env = {"KUBECONFIG": str(cluster.kubeconfig), "TZ": "Europe/Berlin"}
    return CliRunner().invoke(main, [*command.split(), *more], env=env, catch_exceptions=False)


def event(cluster, reason):
    return eventually(lambda: [e for e in cluster.list("Event") if e["reason"] == reason])[0]


def standing(cluster, name, state):
    def found():
        return cluster.get("Reservation", name).get("status", {})

    eventually(lambda: found().get("state") == state)
    return found()


def reservation(name, **spec):
    return {
        "apiVersion": "gpu-spawner.internal/v1",
        "kind": "Reservation",
        "metadata": {"name": name},
        "spec": {"team": "course", "from": "2200-01-07 14:00", "for": "2h"} | spec,
    }
