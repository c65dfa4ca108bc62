"""Background jobs in JupyterLab: a real notebook, run by papermill, and a large array."""

import nbformat
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.lab import LabTab, needs_extension, shows
from tests.support.manifests import model, settings
from tests.support.volumes import HOMES, give_home

pytestmark = needs_extension

# The home is outside the root folder.
SITE = """
c.Spawner.notebook_dir = "~/work"
c.KubeSpawner.profile_list = [{"display_name": "Plain"}, {"display_name": "Vision"}]
"""
TRAIN = """
import pathlib, time
for step in range(100):
    print("step", step, "with", repr(lr))
while not (pathlib.Path.home() / "go").exists():
    time.sleep(0.2)
print("all done".upper())
"""


def write_notebook(file):
    v4 = nbformat.v4
    cells = [
        v4.new_code_cell("lr = 0.1", metadata={"tags": ["parameters"]}),
        v4.new_code_cell(TRAIN),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    file.parent.mkdir()
    nbformat.write(v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), file)


def test_a_notebook_is_run_followed_and_opened(cluster, kubelet, start_hub, page):
    cluster.add_node("small", gpus=1, labels=model("Tesla-T4"))
    cluster.add_node("large", gpus=1, labels=model("A100", 81920))
    cluster.create(settings(timeLimit="8h"))
    hub = start_hub(JOBS_ON + SITE, lab=True)
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    write_notebook(ada.home / "work/train.ipynb")
    (ada.home / "gpu-busy").write_text("42")
    hub.start("ada", {"gpu": 0})
    tab = LabTab(page)
    log_in(page, hub, "ada", to=f"{hub.wait_until_ready('ada')['url']}lab/tree/train.ipynb")

    page.get_by_role("button", name="Run in the background").click()
    shows(tab.verdict, "It can run for 8 hours.")
    expect(tab.field("Parameters")).to_have_attribute("placeholder", "lr = 0.1")
    tab.field("Parameters").press_sequentially("lr = 1.0\nname = <i>first</i>")
    tab.field("Profile").select_option("Vision")
    tab.dialog.get_by_role("checkbox", name="T4").check()
    tab.field("How long").select_option("2 hours")
    shows(tab.verdict, "It can run for 2 hours.")
    tab.answer("Run")
    train = tab.job("train, 1")
    shows(train, "min left · GPU 42%")
    train.get_by_role("button", expanded=False).click()
    output = train.get_by_role("log")
    shows(output, "step 99 with 1.0")

    # The list changes, but the focus and the output stay where they are.
    output.focus()
    output.evaluate("node => node.scrollTop = 10")
    ada.submit(until_file("never"), array="1-1000", name="<b>sweep</b>")
    sweep = tab.job("<b>sweep</b>, 2\N{EN DASH}1001")
    shows(sweep, "999 waiting · 1 running")
    expect(output).to_be_focused()
    assert output.evaluate("node => node.scrollTop") == 10
    sweep.get_by_role("button", expanded=False).click()
    shows(tab.job("Index 2, 3"), "1st in line")
    assert tab.jobs.get_by_role("listitem").count() < 20
    sweep.get_by_role("button", name="Cancel all").press("Enter")
    tab.answer("Cancel jobs 2 to 1001")
    shows(sweep, "1,000 cancelled")
    expect(sweep.get_by_role("button", expanded=True)).to_be_focused()

    # The copy is opened part of the way through, and again at the end.
    train.get_by_role("button", name="Open notebook").click()
    copy = page.locator(".jp-Notebook")
    shows(copy, 'name = "<i>first</i>"')
    (ada.home / "go").touch()
    shows(tab.endings, "Job 1, train: It succeeded.")
    train.get_by_role("button", name="Open notebook").click()
    shows(copy, "ALL DONE")
    train.get_by_role("button", name="Open log").click()
    shows(tab.editor, "Job 1, attempt 1")

    page.reload()
    page.get_by_role("tab", name="File Browser").wait_for()
    tab.editor.wait_for()
    ada.run(["false"], gpu=0)
    shows(tab.endings, "Job 1002, false: It failed")
    expect(tab.endings).to_have_count(1)

    # Notebook 7 has the same, from its list of files.
    page.goto(f"{hub.url}/user/ada/tree")
    tab.run_in_background(page.locator(".jp-DirListing-item", has_text="train.ipynb"))
    shows(tab.verdict, "It can run for 8 hours.")
    tab.answer("Run")
    shows(tab.job("train, 1003"), "It succeeded.")


def test_a_server_is_saved_and_stopped_for_a_job(cluster, kubelet, start_hub, page):
    cluster.add_node("gpu", gpus=1)
    give_home(cluster, "ada", "ReadWriteOncePod")
    hub = start_hub(JOBS_ON + HOMES, lab=True)
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    script = ada.home / "train.sh"
    script.write_text("exit 1")
    hub.start("ada", {"gpu": 0})
    tab = LabTab(page)
    tab.open(hub, "ada", f"{hub.wait_until_ready('ada')['url']}lab/tree/train.sh")
    page.get_by_role("tab", name="Background jobs").click()
    shows(tab.jobs, "You have no jobs.")

    tab.run_in_background(tab.editor)
    shows(tab.verdict, "home folder")
    tab.answer("Run")
    shows(tab.job("train, 1"), "Waiting for your server to stop")
    tab.type("echo typed at the last moment")
    tab.jobs.get_by_role("button", name="Stop my server and run it").click()
    tab.answer("Stop my server and run it")
    shows(tab.card, "so that job 1 could run")
    ada.reaches(1, "succeeded")
    assert "typed at the last moment" in ada.log(1)
