import pytest

from tests.support.browser import find_chromium, log_in


@pytest.mark.soak
def test_a_server_and_its_route_survive_a_killed_hub(cluster, start_hub):
    cluster.add_node("node")
    hub = start_hub()
    assert hub.start("ada", server="extra").ok
    assert list(hub.progress("ada", "extra"))[-1]["ready"]

    hub.restart(kill=True)

    model = hub.wait_until_ready("ada", "extra")
    assert hub.request("GET", model["url"]).json()["JUPYTERHUB_USER"] == "ada"
    hub.stop("ada", "extra")
    assert cluster.list("Pod") == []


@pytest.mark.soak
def test_any_name_logs_in_with_the_password(page, start_hub):
    hub = start_hub()

    log_in(page, hub, "newcomer")

    assert page.url == f"{hub.url}/hub/home"
    assert not hub.user("newcomer")["admin"]
    assert hub.user("admin")["admin"]


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_missing_browser_is_a_skip_except_in_ci(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CI", ci)

    with pytest.raises(outcome, match="apt-get install chromium"):
        find_chromium()
