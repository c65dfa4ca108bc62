"""Reservations from the command line and from kubectl, with a real dispatcher."""

import pytest
import yaml
from click.testing import CliRunner

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins import nodes
from tests.support.manifests import wrapper
from tests.support.reserving import reservation, run
from tests.support.waiting import eventually


def test_an_admin_reserves_and_cancels(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    start_dispatcher()
    made = run(cluster, "reserve ml --team course --gpus 2 --for 2h --from", "tomorrow 14:00")
    assert "14:00 Europe/Berlin for 2 hours" in made.stdout
    eventually(
        lambda: cluster.get("Reservation", "ml").get("status", {}).get("state") == "Accepted"
    )
    assert run(cluster, "reserve ml --cancel").exit_code == 0
    assert not cluster.get("Reservation", "ml")


@pytest.mark.parametrize(("gpus", "warned"), [(2, False), (3, True)])
def test_one_in_a_file_is_checked_too(gpus, warned):
    objects = [nodes.manifest("gpu", gpus=2), reservation("ml", gpus=gpus), wrapper("work")]
    text = yaml.safe_dump_all(objects).replace("2200-01-07 14:00", "2200-01-07T14:00:00")
    result = CliRunner().invoke(main, ["simulate", "-f", "-"], input=text)
    assert result.exit_code == 0
    assert ("Reservation ml is refused. It asks for 3 GPUs" in result.stderr) == warned
