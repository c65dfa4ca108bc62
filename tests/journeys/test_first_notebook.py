"""The main job, in a browser: pick a GPU, run a cell, and hand the GPU on."""

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.manifests import GPU, GPU_TAINT, model
from tests.support.waiting import eventually


def start_with_one_gpu(page, hub, user):
    log_in(page, hub, user, to="/hub/spawn")
    page.get_by_label("GPUs").select_option("1")
    page.get_by_role("button", name="Start", exact=True).click()


def test_two_users_take_turns_on_one_gpu(cluster, start_either_hub, browser):
    cluster.add_node("gpu", gpus=1, labels=model("Tesla-T4"), taints=[GPU_TAINT])
    hub = start_either_hub(lab=True)
    first, second = browser.new_page(), browser.new_page()

    start_with_one_gpu(first, hub, "first")
    first.locator(".jp-LauncherCard[data-category=Notebook]").first.click(timeout=120_000)
    first.get_by_text("| Idle").wait_for(timeout=60_000)
    first.locator(".jp-Cell .cm-content").first.fill("6 * 7")
    first.keyboard.press("Shift+Enter")
    expect(first.locator(".jp-OutputArea-output")).to_have_text("42")

    pod = cluster.get("Pod", "jupyter-first")
    assert pod["metadata"]["ownerReferences"][0]["kind"] == "AppWrapper"
    assert pod["spec"]["nodeName"] == "gpu"
    assert pod["spec"]["containers"][0]["resources"]["limits"][GPU] == "1"

    start_with_one_gpu(second, hub, "second")
    expect(second.locator("#progress-message")).to_contain_text("Waiting for a GPU")
    assert cluster.get("Pod", "jupyter-second") is None

    first.close()
    hub.stop("first")
    second.wait_for_url("**/user/second/**", wait_until="commit", timeout=120_000)
    hub.wait_until_ready("second")

    hub.stop("second")
    eventually(lambda: not any(cluster.list(kind) for kind in ("AppWrapper", "Pod", "Secret")))
