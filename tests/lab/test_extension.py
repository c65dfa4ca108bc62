"""The JupyterLab extension, in Chromium against a real hub. tests/soak has its slower journeys."""

from playwright.sync_api import expect

from tests.support.dispatcher import reaches
from tests.support.lab import LabTab, needs_extension, read, shows, write
from tests.support.manifests import model, settings, wrapper
from tests.support.waiting import eventually

pytestmark = needs_extension


def run_a_script_in_the_background(lab):
    lab.type("import sys; print(sys.argv[1:])")
    lab.run_in_background(lab.editor)
    shows(lab.verdict, "1st in line")
    lab.field("GPUs").select_option("None")
    lab.field("Arguments").fill("'<b>one</b> word")
    lab.answer("Run")
    shows(lab.dialog.get_by_role("alert"), "No closing quotation")
    lab.field("Arguments").fill("'<b>one</b> word' $HOME")
    lab.field("Arguments").press("Enter")
    shows(lab.job("lab, 1"), "It succeeded.")
    lab.job("lab, 1").get_by_role("button", expanded=False).press("Enter")
    shows(lab.jobs.get_by_role("log"), "['<b>one</b> word', '$HOME']")
    shows(lab.endings, "Job 1, lab: It succeeded.")
    lab.endings.get_by_role("button", name="Show jobs").click()


def test_a_user_runs_a_job_keeps_the_gpu_when_warned_and_gives_it_back(cluster, start_hub, browser):
    cluster.add_node("gpu", gpus=1, labels=model("Tesla-T4"))
    cluster.create(settings(timeLimit="8h"))
    hub = start_hub(
        """
        c.GPUSpawner.gpu_idle_timeout = 1
        c.GPUSpawner.gpu_idle_warning = 600
        c.GPUSpawner.gpu_idle_keeps = 1
        c.GPUSpawner.max_jobs_per_user = 5
        """,
        lab=True,
    )
    hub.start("ada", {"gpu": 1})
    url = hub.wait_until_ready("ada")["url"]
    write(hub, url, "lab.py")
    write(hub, url, "notebook.txt")
    window = browser.new_context()
    lab, notebook = LabTab(window.new_page()), LabTab(window.new_page())
    lab.open(hub, "ada", f"{url}lab/tree/lab.py")
    notebook.page.goto(f"{hub.url}{url}edit/notebook.txt")
    shows(lab.status, "T4 · 0% · 7 h 5")
    shows(notebook.status, "T4 · 0% · 7 h 5")
    lab.status.click()
    lab.button("Notify me").click()
    lab.button("Close").click()

    run_a_script_in_the_background(lab)

    lab.type("typed before the warning")
    write(hub, url, "notebook.txt", "newer")
    notebook.editor.click()
    notebook.type_until(lambda: True)
    cluster.create(wrapper("waiting", gpus=1))
    notebook.type_until(lambda: notebook.unsaved.is_visible() or notebook.dialogs_opened())
    assert (notebook.dialogs_opened(), read(hub, url, "notebook.txt")) == (0, "newer")
    assert notebook.editor.text_content() == notebook.typed
    shows(notebook.unsaved, "notebook.txt is not saved, because it has changed on disk")
    notebook.page.keyboard.press("Control+s")
    notebook.answer("Overwrite")
    expect(notebook.unsaved).to_be_hidden()

    shows(lab.card, "someone is waiting")
    shows(lab.status, "stops in")
    expect(lab.editor).to_be_focused()
    eventually(lambda: read(hub, url, "lab.py") == "typed before the warning")
    shows(notebook.card, "someone is waiting")
    assert str(lab.notifications() + notebook.notifications()).count("someone is waiting") == 1

    lab.button("Keep it").click()
    shows(lab.card, "you cannot keep it again")
    expect(lab.button("Keep it")).to_be_hidden()
    expect(lab.editor).to_be_focused()

    lab.button("Give back the GPU").click()
    lab.page.keyboard.press("Enter")
    expect(lab.dialog).to_be_hidden()
    assert hub.server("ada")["ready"]

    notebook.type("typed in another tab")
    lab.type("typed at the last moment")
    lab.button("Give back the GPU").click()
    lab.answer("Give back the GPU")
    lab.page.wait_for_url("**/hub/spawn-pending/**", wait_until="commit")
    reaches(cluster, "waiting", running=1)
    shows(notebook.card, "Your server has stopped")
    window.close()
    hub.wait_until_ready("ada")
    assert read(hub, url, "lab.py") == "typed at the last moment"
    assert read(hub, url, "notebook.txt") == "typed in another tab"
