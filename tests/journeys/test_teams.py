"""Teams, the namespace's own rules and reclaim, as a notebook user meets them."""

from playwright.sync_api import expect

from gpu_spawner.formats.settings import HUB_NAMESPACES
from tests.support.browser import log_in
from tests.support.dispatcher import reaches
from tests.support.doctor import failures
from tests.support.hub import with_dispatcher_args
from tests.support.manifests import quota, settings, wrapper
from tests.support.waiting import eventually

# No label could hold this name.
VISION = "vision & Co, <b>東京</b> " + "é" * 64


def test_a_member_of_two_teams_chooses_borrows_and_is_told_of_a_reclaim(
    cluster, start_either_hub, page
):
    cluster.add_node("gpu", gpus=4)
    cluster.create_all(*quota(3, {"speech": 1, VISION: 1, "other": 1}, hard=["speech"]))
    hub = start_either_hub(
        with_dispatcher_args("--reclaim", "--reclaim-notice=0")
        + f"""
c.Spawner.poll_interval = 1
groups = "speech", {VISION!r}, "staff"
c.JupyterHub.load_groups = {{name: {{"users": ["ada"]}} for name in groups}}
"""
    )
    assert f"your teams: speech, {VISION}" in hub.refusal("ada", {"gpu": 1, "team": "other"})
    log_in(page, hub, "ada", to="/hub/spawn")

    page.get_by_label("GPUs").select_option("3")
    expect(page.locator("#gpu-verdict")).to_contain_text("team speech may use at most 1")
    expect(page.locator("#gpu-team-use")).to_have_text("Team speech is using 0 of its 1 GPU.")
    page.get_by_role("button", name=f"Start now as team {VISION}").click()
    page.wait_for_url("**/user/ada/**")
    reaches(cluster, "jupyter-ada", team=VISION, totalgpu=3)

    cluster.create(wrapper("owner", team="other"))
    reaches(cluster, "owner", running=1)
    eventually(lambda: hub.server("ada") is None and not cluster.get("AppWrapper", "jupyter-ada"))
    page.goto(f"{hub.url}/hub/spawn")
    expect(page.get_by_text("Your last server was stopped. Work with a stronger")).to_be_visible()
    expect(page.get_by_label("Team")).to_have_value("speech")


def test_what_admission_would_do_is_judged_at_start(cluster, start_either_hub):
    cluster.add_node("gpu", gpus=1, cpu="4")
    hub = start_either_hub()
    limits = [{"type": "Container", "default": {"cpu": "6"}, "max": {"cpu": "6"}}]
    meta = {"name": "defaults"}
    cluster.create(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": meta, "spec": {"limits": limits}}
    )

    assert "You asked for 6 CPUs, but the largest machine has 4." in hub.refusal("ada", {"gpu": 1})

    enforce = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.patch("Namespace", cluster.namespace, {"metadata": {"labels": enforce}})
    assert "do not allow this server: violates PodSecurity" in hub.refusal("ada", {"gpu": 1})
    assert cluster.list("AppWrapper") == []


def test_a_copy_of_a_servers_metadata_cannot_have_that_server_stopped(cluster, start_either_hub):
    def copy_for(user, **spec):
        names = {"hub.jupyter.org/username": user, "hub.jupyter.org/servername": ""}
        manifest = wrapper(f"as-{user}", annotations=names, **spec)
        manifest["metadata"]["labels"] = labels
        cluster.create(manifest)

    cluster.add_node("gpu", gpus=3)
    hub = start_either_hub()
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    labels = cluster.get("AppWrapper", "jupyter-ada")["metadata"]["labels"]

    copy_for("ada", schedulingSpec={"dispatchDuration": {"limit": 1}})
    reaches(cluster, "as-ada", state="Failed")
    # The hub deletes this one in a round that has seen the other end.
    copy_for("nobody")
    eventually(lambda: not cluster.get("AppWrapper", "as-nobody"))

    assert "Stopping jupyter-ada" not in hub.log()
    assert hub.server("ada")["ready"]

    assert failures(cluster, "hub") == []
    of_another_hub = settings()
    of_another_hub["metadata"]["annotations"] = {HUB_NAMESPACES: "other"}
    cluster.create(of_another_hub)
    [failure] = failures(cluster, "hub")
    assert "Add that hub to the chart's `hubs`" in failure
