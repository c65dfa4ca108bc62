"""Somebody types in a notebook while a warning, a save that fails and the stop arrive."""

import json

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.lab import PATIENCE, LabTab, needs_extension, read, shows, write
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

pytestmark = needs_extension

NOTEBOOK = "work/train.ipynb"


def notebook(source):
    cell = {"cell_type": "raw", "id": "one", "metadata": {}, "source": source}
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    return json.dumps({"cells": [cell], "metadata": metadata, "nbformat": 4, "nbformat_minor": 5})


def test_no_key_is_taken_and_unsaved_work_stays_on_screen(cluster, start_hub, gpu_use, browser):
    cluster.add_node("gpu", gpus=1)
    # All of so short a warning is its last stretch, in which each edit is saved.
    limits = "c.GPUSpawner.gpu_idle_timeout = 1\nc.GPUSpawner.gpu_idle_warning = 85"
    hub = start_hub(gpu_use.hub_config + limits, lab=True)
    hub.start("ada", {"gpu": 1})
    url = hub.wait_until_ready("ada")["url"]
    hub.request("PUT", f"{url}api/contents/work", json={"type": "directory"}).raise_for_status()
    write(hub, url, NOTEBOOK, notebook(""))
    page = browser.new_context().new_page()
    tab, cell = LabTab(page), page.locator(".jp-Cell .cm-content")
    log_in(page, hub, "ada", to=f"{url}lab/tree/{NOTEBOOK}")
    shows(page.locator(".jp-StatusBar-Widget"), "Idle")
    # The file browser has a dialog for a folder that has gone, so it is taken elsewhere.
    page.locator(".jp-BreadCrumbs-home").click()
    cell.click()

    def on_disk():
        return read(hub, url, NOTEBOOK)["cells"][0]["source"]

    def move_folder(old, new):
        hub.request("PATCH", f"{url}api/contents/{old}", json={"path": new}).raise_for_status()

    def card_says(text):
        return lambda: tab.card.is_visible() and text in tab.card.inner_text()

    # The file is newer than the tab when the warning comes.
    write(hub, url, NOTEBOOK, notebook("newer"))
    tab.type_until(lambda: tab.typed)
    cluster.create(wrapper("waiting", gpus=1))
    tab.type_until(lambda: card_says("changed on disk")() or tab.dialogs_opened())
    assert (tab.dialogs_opened(), on_disk()) == (0, "newer")
    assert cell.text_content() == tab.typed

    # Once its user has chosen a version, saving goes on.
    page.keyboard.press("Control+s")
    tab.answer("Overwrite")
    expect(tab.unsaved).to_be_hidden()
    cell.click()
    page.keyboard.press("Control+End")
    tab.type_until(lambda: True)
    expect(page.locator(".lm-TabBar-tab.jp-mod-dirty")).to_have_count(0, timeout=PATIENCE)
    assert on_disk() == tab.typed

    # A save that fails is told, and is tried again.
    move_folder("work", "elsewhere")
    tab.type_until(card_says(f"{NOTEBOOK} could not be saved"))
    move_folder("elsewhere", "work")
    eventually(lambda: page.title() and on_disk() == tab.typed)
    expect(tab.unsaved).to_be_hidden()

    # JupyterLab notices the stop too, and has a dialog of its own for it.
    with page.expect_response(lambda answer: "/api/kernels?" in answer.url and answer.status > 400):
        tab.type_until(card_says("Your server has stopped"))
    tab.type_until(card_says(NOTEBOOK))
    assert cell.text_content() == tab.typed
    assert tab.dialogs_opened() == 1, "only the one that Ctrl+S opened"
    tab.card.press("Escape")
    tab.status.click()
    shows(tab.card, NOTEBOOK)
    expect(tab.button("Close")).to_be_hidden()

    # What the card advises must work.
    eventually(lambda: hub.server("ada") is None)
    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    with page.expect_popup() as popup:
        tab.button("Start again").click()
    popup.value.wait_for_url(f"**{url}lab**")
    # Until JupyterLab shows, a second tab may yet go on to a workspace of its own.
    popup.value.locator("#main").wait_for(timeout=120_000)
    popup.value.close()
    cell.press("Control+s")
    shows(tab.card, "Your server is running again")
    expect(tab.unsaved).to_be_hidden()
    assert on_disk() == tab.typed
