"""What notebook users are told of maintenance and of a reservation that stops them."""

import subprocess
import sys

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.history import states_in
from tests.support.hub import Tab
from tests.support.waiting import eventually


def test_users_are_told_and_then_warned(cluster, start_hub, page):
    def reserve(words):
        env = {"KUBECONFIG": str(cluster.kubeconfig)}
        command = [sys.executable, "-m", "gpu_spawner.cli", "reserve", *words.split()]
        subprocess.run(command, env=env, check=True)

    cluster.add_node("gpu", gpus=1)
    hub = start_hub()
    hub.start("ada", {"gpu": 1})
    hub.start("bob", {"gpu": 0})
    ada, bob = Tab(hub, "ada"), Tab(hub, "bob")
    log_in(page, hub, "bob")

    reserve("fan --node gpu --from +3d")
    expect(page.locator("#gpu-servers")).to_contain_text("due for maintenance")
    for tab in (ada, bob):
        assert "maintenance" in [news["kind"] for news in tab.status()["news"]]
        assert tab.status()["warning"] is None
    reserve("fan --cancel")
    eventually(lambda: bob.status()["maintenance_at"] is None)

    reserve("class --team course --gpus 1 --from now --for 1h --stop-running")
    assert ada.reaches("warned")["warning"]["cause"] == "reserved"
    ended = eventually(lambda: (found := ada.status())["state"] == "ended" and found, 400)
    assert "reserved for another team" in ended["message"]
    assert bob.status()["state"] == "running"
    history = hub.process.directory / "gpu-history.sqlite"
    eventually(lambda: states_in(history) == [("jupyter-ada", "reserved")])
