"""The spawn page, in a browser."""

from playwright.sync_api import expect

from gpu_spawner.formats.profile import object_name
from tests.support.browser import log_in
from tests.support.manifests import GPU_TAINT, config_map, model, pod
from tests.support.versions import newest_hub_first


def test_the_page_tells_the_truth_and_offers_a_way_out(cluster, start_either_hub, page):
    cluster.add_node("cpu")
    cluster.add_node("t4", gpus=2, labels=model("Tesla-T4", 15360), taints=[GPU_TAINT])
    cluster.add_node("a100", gpus=4, labels=model("A100", 81920), taints=[GPU_TAINT])
    cluster.create(config_map(object_name("ada"), profile="last_selected_size: <img src=//x>"))
    hub = start_either_hub("c.KubeSpawner.profile_list = [{'display_name': 'Small'}]")
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.set_viewport_size({"width": 360, "height": 740})
    log_in(page, hub, "ada", to="/hub/spawn")
    verdict, a100 = page.locator("#gpu-verdict"), page.locator("label", has_text="A100")

    expect(page.get_by_text('"<img src=//x>" is no longer offered')).to_be_visible()
    expect(page.get_by_label("Small")).to_be_checked()
    expect(page.get_by_label("GPUs").locator("option")).to_have_text(["None", "1", "2", "3", "4"])
    expect(a100).to_contain_text("80 GB")
    expect(a100).to_contain_text("4 of 4 free")

    page.get_by_label("GPUs").focus()
    page.keyboard.type("3")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(verdict).to_contain_text("You asked for 3 GPUs, but the largest machine has 2.")
    expect(verdict.get_by_role("button")).to_have_text("Start now with 3 A100")
    page.keyboard.press("ArrowDown")
    expect(verdict).to_have_text("This can start now.")

    cluster.create(pod("squatter", 4, nodeName="a100"))
    expect(a100).to_contain_text("0 of 4 free")
    expect(verdict).to_contain_text("all that you could use are busy. You would be 1st in line.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.get_by_role("button", name="Start now with 2 Tesla T4").click()
    page.wait_for_url("**/user/ada/**")
    assert cluster.get("Pod", "jupyter-ada")["spec"]["nodeName"] == "t4"
    assert all(url.startswith(hub.url) for url in requested)


@newest_hub_first
def test_with_gpu_profiles_the_verdict_and_the_alternative_are_profiles(
    cluster, start_either_hub, page
):
    cluster.add_node("gpu", gpus=2)
    cluster.create(pod("squatter", 1, nodeName="gpu"))
    hub = start_either_hub("""
        c.KubeSpawner.profile_list = [
            {
                "display_name": name,
                "kubespawner_override": {"extra_resource_limits": {"nvidia.com/gpu": n}},
            }
            for name, n in [("Plain", 0), ("One card", 1), ("Two cards", 2)]
        ]
    """)
    log_in(page, hub, "ada", to="/hub/spawn")
    expect(page.locator("[name=gpu]")).to_have_count(0)

    page.get_by_label("Two cards").check()
    expect(page.locator("#gpu-verdict")).to_contain_text("no suitable machine has more than 1 free")
    page.get_by_role("button", name='Start now with "One card"').click()

    page.wait_for_url("**/user/ada/**")
    assert cluster.get("AppWrapper", "jupyter-ada")["status"]["totalgpu"] == 1
