"""Take the pictures in docs/images again, from the demo: `make screenshots`."""

import random
import time
from datetime import UTC, datetime, timedelta
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from playwright.sync_api import Browser, Page, expect

from gpu_spawner.demo import deployment
from gpu_spawner.demo.process import free_ports
from gpu_spawner.history import store
from tests.support import fake_notebook
from tests.support.browser import launch, log_in
from tests.support.cluster import Cluster
from tests.support.history import HOUR, MARCH, past_run
from tests.support.hub import HubDriver
from tests.support.lab import PATIENCE, LabTab, shows, write
from tests.support.manifests import quota
from tests.support.waiting import eventually

IMAGES = Path(__file__).parents[2] / "docs" / "images"
A100, T4 = "NVIDIA-A100-SXM4-80GB", "Tesla-T4"
TEAMS = {"vision": ["ada", "bo"], "speech": ["cy", "di"]}
CONFIG = """
c.JupyterHub.tornado_settings.update(dict(slow_spawn_timeout=1))
c.JupyterHub.load_groups = {groups!r}
c.GPUSpawner.history_db_url = {history!r}
c.GPUSpawner.gpu_prices = {prices!r}

def only_ada_needs_jupyterlab(spawner):
    if spawner.user.name != "ada":
        spawner.cmd = {command!r}

c.Spawner.pre_spawn_hook = only_ada_needs_jupyterlab
c.GPUSpawner.gpu_choice = True
"""
TRAINING = """import torch

model = torch.nn.Linear(784, 10).to("cuda")
optimizer = torch.optim.AdamW(model.parameters())
"""


def make_up_history(path: str) -> None:
    """Five weeks in which each user has a run on most days."""
    history, chance = store.open(path, create=True), random.Random(0)
    today = (time.time() - MARCH) // (24 * HOUR)
    history.note_capacity(MARCH + (today - 36) * 24 * HOUR, {A100: 4, T4: 2, "NVIDIA-L4": 2})
    runs = []
    for day in range(1, 36):
        for team, users in TEAMS.items():
            for user in (user for user in users if chance.random() < 0.8):
                hours, wait = chance.uniform(3, 8), chance.choice([2, 3, 5, 600, 2400])
                start = (today - day) * 24 + chance.uniform(8, 14)
                what = {"model": chance.choice([A100, A100, T4]), "gpus": chance.choice([1, 2, 2])}
                busy = hours * HOUR * chance.uniform(0.3, 0.9)
                runs.append(
                    past_run(start, hours, wait, user=user, team=team, busy_seconds=busy, **what)
                )
    history.write(runs)


def fill(demo: deployment.Deployment, hub: HubDriver, directory: Path) -> None:
    """Two teams hold all of the A100s, and tomorrow has a reservation."""
    cluster = Cluster(demo.plane, directory)
    cluster.namespace = deployment.NAMESPACE
    cluster.create_all(*quota(10, dict.fromkeys(TEAMS, 5)))
    cluster.patch("ConfigMap", "gpu-spawner", {"data": {"timeLimit": "8h"}})
    soon = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) + timedelta(hours=15)
    spec = {"team": "speech", "gpus": 2, "model": T4, "from": soon.isoformat(), "for": "3h"}
    eventually(lambda: hub.api("POST", "/gpus/reservations", json={"name": "tutorial"} | spec).ok)
    hub.start("ada", {"gpu": 2, "gpu_model": A100})
    hub.start("cy", {"gpu": 2, "gpu_model": A100, "duration": 2 * HOUR})
    hub.start("di", {"gpu": 1, "gpu_model": T4, "duration": 4 * HOUR})
    for user in ("ada", "cy", "di"):
        hub.wait_until_ready(user)
    for user, busy in (("ada", "85"), ("cy", "60")):
        (directory / "demo-homes" / cluster.namespace / f"jupyter-{user}/gpu-busy").write_text(busy)


def save(page: Page, name: str, down_to: str = "") -> None:
    """The page down to the end of this element, in few enough colours to keep the file small."""
    clip = {"x": 0, "y": 0, **page.viewport_size}
    if down_to:
        bottom = "element => element.getBoundingClientRect().bottom + scrollY"
        clip["height"] = page.locator(down_to).last.evaluate(bottom) + 16
    page.mouse.move(0, 0)
    taken = page.screenshot(full_page=True, clip=clip, animations="disabled")
    image = Image.open(BytesIO(taken)).convert("RGB")
    image.quantize(256, Image.Quantize.FASTOCTREE).save(IMAGES / f"{name}.png", optimize=True)
    print(f"{name}.png")


def take_all(browser: Browser, hub: HubDriver) -> None:
    def window(width: int, height: int = 520) -> Page:
        return browser.new_page(viewport={"width": width, "height": height}, locale="en-GB")

    log_in(page := window(1000), hub, "bo", to="/hub/spawn")
    page.get_by_label("GPUs").select_option("2")
    page.get_by_label("A100").check()
    expect(page.locator("#gpu-verdict")).to_contain_text("1st in line")
    save(page, "spawn-page", "#spawn_form")

    page.get_by_role("button", name="Start", exact=True).click()
    expect(page.locator("#progress-message")).to_contain_text("1st in line")
    expect(page.get_by_role("button", name="Work without a GPU meanwhile")).to_be_visible()
    save(page, "waiting", "#progress-details")

    page.goto(f"{hub.url}/hub/home")
    expect(page.get_by_text("1st in line")).to_be_visible()
    save(page, "home", ".container:visible")
    page.close()

    write(hub, "/user/ada/", "train.py", TRAINING)
    lab = LabTab(window(1000))
    lab.open(hub, "ada", "/user/ada/lab/tree/train.py")
    shows(lab.status, "A100")
    lab.status.click()
    shows(lab.card, "A100")
    save(lab.page, "jupyterlab")

    log_in(page := window(1240), hub, "admin", to="/hub/gpus")
    save(page, "gpu-page", "#timeline")
    page.goto(f"{hub.url}/hub/gpus/usage")
    save(page, "usage", "#by-team")

    take_panel(lab, hub)
    take_jobs(window(1000), hub)


def take_panel(lab: LabTab, hub: HubDriver) -> None:
    """One job is under way, and the user is about to run another."""
    epochs = 'for n in 1 2 3; do echo "epoch $n: loss 0.$((90 / n))"; done; sleep 3600'
    job = {"name": "baseline", "command": ["sh", "-c", epochs], "gpu_model": T4}
    hub.api("POST", "/gpus/users/ada/jobs", json=job).raise_for_status()
    lab.page.set_viewport_size({"width": 1200, "height": 760})
    lab.button("Close").click()
    lab.page.get_by_role("button", name="No", exact=True).click()  # to JupyterLab's news
    lab.page.get_by_role("tab", name="Background jobs").click()
    lab.job("baseline, 1").get_by_role("button", expanded=False).click()
    shows(lab.jobs, "epoch 3")
    shows(lab.jobs, "GPU 85%")
    lab.run_in_background(lab.editor)
    lab.field("Arguments").fill("--epochs 20")
    shows(lab.verdict, "It can run for")
    save(lab.page, "jupyterlab-jobs")
    lab.page.close()


def take_jobs(page: Page, hub: HubDriver) -> None:
    """A user with no server has a job that has failed, and an array under way."""
    hub.create_user("eve")
    hub.api("POST", "/groups/speech/users", json={"users": ["eve"]}).raise_for_status()
    sweep = ["sh", "-c", '[ "$GPU_JOB_INDEX" -le 5 ] || sleep 3600']
    for job in (
        {"name": "prepare", "command": ["false"], "gpu": 0},
        {"name": "sweep", "command": sweep, "gpu": 1, "gpu_model": "NVIDIA-L4", "array": "1-20"},
    ):
        assert (made := hub.api("POST", "/gpus/users/eve/jobs", json=job)).ok, made.text
    log_in(page, hub, "eve")
    expect(page.locator("#array-2")).to_contain_text("2 running, 13 waiting, 5 succeeded.")
    save(page, "home-jobs", "#gpu-jobs")


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    expect.set_options(timeout=PATIENCE)
    with TemporaryDirectory() as name:
        directory, [port] = Path(name), free_ports(1)
        make_up_history(history := str(directory / "history.sqlite"))
        config = directory / "config.py"
        config.write_text(
            CONFIG.format(
                groups={team: {"users": users} for team, users in TEAMS.items()},
                history=history,
                prices={A100: 3.0, T4: 0.5},
                command=fake_notebook.COMMAND,
            )
        )
        with deployment.run(directory, port, config_files=[config]) as demo, launch() as browser:
            fill(demo, hub := HubDriver(demo.hub), directory)
            take_all(browser, hub)


if __name__ == "__main__":
    main()
