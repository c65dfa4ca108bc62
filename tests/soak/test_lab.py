"""The JupyterLab extension's slower journeys: real stops, a turn, and hubs that are unusual."""

from playwright.sync_api import expect

from gpu_spawner.formats.profile import object_name
from tests.support.dispatcher import reaches
from tests.support.lab import LabTab, needs_extension, read, shows, write
from tests.support.manifests import config_map, model, settings, wrapper
from tests.support.meanwhile import gpus
from tests.support.waiting import eventually

pytestmark = needs_extension


def editing(hub, page, options, user="ada", server=""):
    """Start a server, and open notes.txt in it."""
    hub.start(user, options, server)
    url = hub.wait_until_ready(user, server)["url"]
    write(hub, url, "notes.txt")
    tab = LabTab(page)
    tab.open(hub, user, f"{url}lab/tree/notes.txt")
    return tab, url


def test_an_idle_stop_saves_the_last_edit_and_says_why(cluster, start_hub, gpu_use, page):
    cluster.add_node("gpu", gpus=1, labels=model("Tesla-T4"))
    limits = "c.GPUSpawner.gpu_idle_timeout = 1\nc.GPUSpawner.gpu_idle_warning = 25"
    hub = start_hub(gpu_use.hub_config + limits, lab=True)
    gpu_use.make_busy(cluster.namespace, "jupyter-ada", 42)
    tab, url = editing(hub, page, {"gpu": 1})
    shows(tab.status, "1 × Tesla T4 · 42%")  # noqa: RUF001

    gpu_use.make_busy(cluster.namespace, "jupyter-ada", 0)
    cluster.create(wrapper("waiting", gpus=1))
    shows(tab.card, "Your GPU has done no work")
    tab.type("typed during the warning")
    shows(tab.card, "someone was waiting")
    expect(tab.unsaved).to_be_hidden()
    with page.expect_popup() as popup:
        tab.button("Start again").click()
    expect(popup.value.get_by_role("button", name="Start", exact=True)).to_be_visible()

    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    assert read(hub, url, "notes.txt") == "typed during the warning"


def test_a_starts_notice_is_shown_once(cluster, start_hub, page):
    cluster.add_node("cpu")
    cluster.create(config_map(object_name("ada"), profile="gpu: 4"))
    tab, _ = editing(start_hub(lab=True), page, None)
    notice = page.get_by_text("your server starts without")
    expect(notice).to_be_visible()
    with page.expect_response("**/api/gpu/server/**", timeout=60_000):
        page.reload()
    expect(tab.editor).to_be_visible()
    expect(notice).to_be_hidden()


def test_a_time_limit_is_extended_until_somebody_waits(cluster, start_hub, page):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="90s"))
    hub = start_hub(lab=True)
    tab, _ = editing(hub, page, {"gpu": 1}, user="ada+é@example.org", server="run-1")
    shows(tab.card, "about to reach its time limit")
    tab.button("Extend").click()
    shows(tab.card, "longer")
    expect(tab.card).not_to_contain_text("about to reach")

    cluster.create(wrapper("waiting", gpus=1))
    tab.button("Close").click()
    shows(tab.card, "about to reach its time limit")
    tab.button("Extend").click()
    shows(tab.card, "would delay somebody")
    shows(tab.card, "It reached its time limit")


def test_a_waiting_user_switches_only_by_choice(cluster, start_hub, page):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(lab=True)
    cluster.create(wrapper("holder", gpus=1))
    reaches(cluster, "holder", running=1)
    tab, url = editing(hub, page, {"gpu": 1, "gpu_meanwhile": True}, server="run-1")
    shows(tab.status, "No. 1 in line")

    cluster.delete("AppWrapper", "holder")
    shows(tab.card, "It is your turn")
    tab.type("mine")
    write(hub, url, "notes.txt", "somebody else's")
    tab.button("Switch").click()
    tab.answer("Switch")
    shows(tab.dialog, "notes.txt could not be saved")
    tab.answer("Cancel")
    assert read(hub, url, "notes.txt") == "somebody else's"

    shows(tab.unsaved, "changed on disk")
    tab.editor.press("Control+s")
    tab.answer("Overwrite")
    expect(tab.unsaved).to_be_hidden()
    tab.button("Switch").click()
    tab.answer("Switch")
    shows(tab.status, "× GPU")  # noqa: RUF001
    assert gpus(cluster, "ada--run-1") == 1
    assert read(hub, url, "notes.txt") == "mine"


def test_a_hub_that_restarts_is_not_a_server_that_stopped(cluster, start_hub, browser):
    page = browser.new_context().new_page()
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(lab=True)
    tab, url = editing(hub, page, {"gpu": 1})
    shows(tab.status, "GPU")
    hub.process.kill()
    shows(tab.status, "out of date")
    hub.process.start()
    expect(tab.status).not_to_contain_text("out of date")

    tab.type("not saved")
    cluster.delete("AppWrapper", "jupyter-ada")
    shows(tab.unsaved, "Changes to notes.txt are not saved")

    # What the card advises must work.
    eventually(lambda: hub.server("ada") is None)
    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    other = page.context.new_page()
    other.goto(f"{hub.url}{url}edit/notes.txt")
    other.locator(".cm-content").wait_for(timeout=120_000)
    tab.editor.press("Control+s")
    eventually(lambda: read(hub, url, "notes.txt") == "not saved")


def test_it_is_silent_on_a_hub_with_another_spawner(cluster, start_hub, page):
    cluster.add_node("cpu")
    hub = start_hub("c.JupyterHub.spawner_class = 'kubespawner.KubeSpawner'", lab=True)
    asked = []
    page.on("response", lambda r: "/api/gpu/" in r.url and asked.append(r.status))
    page.clock.install()
    tab, _ = editing(hub, page, None)
    eventually(lambda: page.title() and asked)
    page.clock.run_for(120_000)
    assert asked == [404]
    expect(tab.status.or_(tab.card).or_(tab.dialog).filter(visible=True)).to_have_count(0)
