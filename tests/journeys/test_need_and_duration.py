"""Asking for what a GPU must be like, and for how long, on the page and through the API."""

import pytest
import yaml
from playwright.sync_api import expect

from gpu_spawner.formats.profile import object_name
from tests.support.browser import log_in
from tests.support.dispatcher import reaches
from tests.support.manifests import GPU, config_map, model, pod, quota, settings, wrapper
from tests.support.waiting import eventually


@pytest.mark.soak
def test_a_need_and_a_duration(cluster, start_hub, page, subtests):
    def node_of(user):
        return cluster.get("Pod", f"jupyter-{user}")["spec"]["nodeName"]

    def stored(user):
        found = eventually(lambda: cluster.get("ConfigMap", object_name(user)))
        return yaml.safe_load(found["data"]["profile"])

    def told(user):
        hub.wait_until_ready(user)
        return list(hub.progress(user))[-1]["message"]

    def limited(name, gpus, seconds):
        on_t4 = pod(name, gpus, nodeSelector={"nvidia.com/gpu.product": "T4"})
        return wrapper(name, on_t4, schedulingSpec={"dispatchDuration": {"limit": seconds}})

    cluster.add_node("t4", gpus=2, labels=model("T4", 15360))
    cluster.add_node("a100", gpus=1, labels=model("A100", 40536))
    cluster.add_node("h100", gpus=1, labels=model("H100", 81559))
    cluster.create_all(
        settings(timeLimit="8h"),
        pod("on-a100", 1, nodeName="a100"),
        pod("on-h100", 1, nodeName="h100"),
        config_map(object_name("cy"), profile="gpu: 1\ngpu_model: [T4, V100]\ngpu_memory: 500"),
        config_map(object_name("di"), profile="gpu: 1\ngpu_duration: long"),
    )
    hub = start_hub()
    verdict = page.locator("#gpu-verdict")

    with subtests.test("what cannot be had is refused"):
        for options, words in [
            ({"gpu_memory": 100}, "100 GB on each GPU, but the largest here has 80 GB."),
            ({"gpu_memory": 40, "gpu_model": "T4"}, "but T4 has 16 GB."),
            ({"gpu_model": ["T4", "V100"]}, "one or more of: T4, A100, H100"),
            ({"duration": 28801}, "at most 8 hours"),
            ({"duration": "9 hours"}, "is 32400 seconds"),
            ({"duration": "1:30"}, "with its unit, such as 90m"),
        ]:
            assert words in hub.refusal("ada", {"gpu": 1} | options)

    with subtests.test("a least memory starts on whichever frees first, from one place in line"):
        hub.start("ada", {"gpu": 1, "gpu_memory": 40})
        assert any("1st in line" in event["message"] for event in hub.progress("ada"))
        cluster.delete("Pod", "on-h100")
        assert "Your server has 1 H100 (80 GB)." in told("ada")
        assert (node_of("ada"), stored("ada")["gpu_memory"]) == ("h100", 40)

    with subtests.test("what is stored and cannot be had gives way, with a notice"):
        hub.start("cy")
        assert '"V100" can be found now, so it is left out. No GPU with 500 GB' in told("cy")
        assert node_of("cy") == "t4"
        hub.stop("cy")

    with subtests.test("neither a bad stored value nor a need with no count passes unsaid"):
        log_in(page, hub, "di", to="/hub/spawn")
        expect(page.get_by_text('"gpu_duration" is left out')).to_contain_text("such as 3600")
        expect(page.get_by_label("GPUs")).to_have_value("1")
        page.context.clear_cookies()
        hub.start("ed", {"gpu_memory": 40})
        assert "which GPUs but not how many" in told("ed")

    with subtests.test("the page shows each model's wait, and takes several models"):
        cluster.create(limited("holder", 1, 4200))
        reaches(cluster, "holder", running=1)
        cluster.create(limited("large", 2, 28800))
        reaches(cluster, "large", reason="waits-for-capacity")
        log_in(page, hub, "bo", to="/hub/spawn")
        expect(page.get_by_label("How long")).to_be_hidden()
        page.get_by_label("GPUs").select_option("1")
        expect(page.locator("label", has_text="H100")).to_contain_text("within about 8 hours")
        page.get_by_label("GPU memory").select_option("40")
        expect(page.locator("label", has_text="T4")).to_contain_text("too little memory")
        page.get_by_label("GPU memory").select_option("")
        page.get_by_role("switch").check()
        page.get_by_label("T4").check()
        page.get_by_label("A100").check()
        expect(page.get_by_label("Any model")).not_to_be_checked()

    with subtests.test("a short request passes a longer one, in one click"):
        expect(verdict).to_contain_text("For 1 hour you could start now.")
        page.get_by_role("button", name="Start now for 1 hour").click()
        page.wait_for_url("**/user/bo/**")
        assert reaches(cluster, "jupyter-bo", running=1)["terms"]["timeLimit"] == 3600
        reaches(cluster, "large", reason="waits-for-capacity")
        page.goto(f"{hub.url}/hub/home")
        expect(page.locator(".announcement")).to_contain_text("Your server has 1 T4 (16 GB).")

    with subtests.test("the choice is remembered, but not the offer that was taken"):
        hub.stop("bo")
        assert stored("bo")["gpu_model"] == ["T4", "A100"]
        assert "gpu_models" not in stored("bo")
        page.goto(f"{hub.url}/hub/spawn")
        expect(page.get_by_role("checkbox", checked=True)).to_have_count(2)
        expect(page.get_by_label("How long")).to_have_value("")
        page.get_by_label("How long").select_option("3600")
        expect(verdict).to_contain_text("This can start now. It can run for 1 hour.")

    with subtests.test("a server is held to its own limit"):
        hub.start("cy", {"gpu": 1, "duration": 2})
        eventually(lambda: cluster.get("AppWrapper", "jupyter-cy"))
        eventually(lambda: hub.server("cy") is None)
        hub.start("cy", {"gpu": 0})
        assert "It reached its time limit." in told("cy")

    with subtests.test("quota by model: the team's use, a refusal, and a model that it may use"):
        hub.stop("cy")
        for kind, name in ("AppWrapper", "large"), ("Pod", "on-a100"):
            cluster.delete(kind, name)
        limits = {GPU: 4, "gpu-model/H100": 1, "gpu-model/A100": 0}
        cluster.create_all(*quota(4, {"default": limits}, hard=["default"]))
        page.get_by_role("switch").uncheck()
        page.get_by_label("A100").check()
        expect(page.locator("#gpu-team-use")).to_have_text(
            "The default team is using 2 of its 4 GPUs. Your team may not use A100. "
            "The default team is using 1 of its 1 H100 GPU."
        )
        expect(page.locator("label", has_text="A100")).to_contain_text("beyond your quota")
        refusal = hub.refusal("cy", {"gpu": 1, "gpu_model": "A100"})
        assert "1 A100 GPU, but the default team may use none. Choose " in refusal
        expect(verdict).to_contain_text(refusal)
        page.get_by_role("button", name="Start now with 1 T4").click()
        page.wait_for_url("**/user/bo/**")
        assert "Your server has 1 T4" in told("bo")
