"""Hubs as sites really configure them."""

import pytest
from playwright.sync_api import expect

from gpu_spawner.demo import binaries
from gpu_spawner.demo.errors import DemoError
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.process import LOOPBACK, free_ports
from tests.deploy import tls_notebook
from tests.deploy.helm import STOCK_RULES, Release, hub_entry, mount, refusals
from tests.support.browser import log_in
from tests.support.dispatcher import reaches
from tests.support.hub import HubDriver, hub_config
from tests.support.waiting import eventually

CUSTOMISED = """
import jupyterhub_fancy_profiles

class SiteSpawner(gpu_spawner.hub.GPUSpawner):
    async def start(self):
        self.environment = {{"SITE": "ours"}}
        return await super().start()

c.JupyterHub.spawner_class = SiteSpawner
c.KubeSpawner.enable_user_namespaces = True
c.KubeSpawner.user_namespace_template = "{prefix}{{username}}"
c.KubeSpawner.profile_list = [
    {{"display_name": "Small", "slug": "small", "default": True}},
    {{
        "display_name": "With a GPU",
        "slug": "gpu",
        "kubespawner_override": {{"extra_resource_limits": {{"nvidia.com/gpu": "1"}}}},
    }},
]
jupyterhub_fancy_profiles.setup_ui(c)
gpu_spawner.hub.configure(c)
"""
CREATE_NAMESPACES = {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["create"]}


def test_a_subclass_with_user_namespaces_named_servers_and_fancy_profiles(
    cluster, start_either_hub, page, tmp_path
):
    cluster.add_node("gpu", gpus=1)
    prefix = f"{cluster.namespace}-user-"
    space = f"{prefix}ada"
    account = cluster.kubeconfig_for(cluster_rules=[*STOCK_RULES, CREATE_NAMESPACES])
    release = Release(cluster, tmp_path)
    entry = hub_entry(account, cluster.namespace, userNamespaces=f"{prefix}*")
    release.install({"hubs": [entry], "dispatcher": {"enabled": False}})
    hub = start_either_hub(CUSTOMISED.format(prefix=prefix), kubeconfig=account, env=release.env)

    hub.start("ada", {"profile": "gpu"}, server="first")
    hub.wait_until_ready("ada", "first")
    assert hub.request("GET", "/user/ada/first/").json()["SITE"] == "ours"
    [first] = cluster.list("AppWrapper", space)
    assert f"Dispatching in namespaces: {prefix}*" in hub.log()

    log_in(page, hub, "ada", to="/hub/spawn")
    page.get_by_text("With a GPU").click()
    expect(page.locator("#gpu-verdict")).to_have_attribute("data-outcome", "waits-for-capacity")
    page.get_by_role("button", name="Start", exact=True).click()
    eventually(lambda: len(cluster.list("AppWrapper", space)) == 2)
    reaches(cluster, "jupyter-ada", space, reason="waits-for-capacity")

    hub.stop("ada", "first")
    hub.wait_until_ready("ada")
    assert cluster.get("AppWrapper", first["metadata"]["name"], space) is None
    assert cluster.get("ConfigMap", "jupyterhub-singleuser-profile-ada")
    assert refusals(hub.log()) == []


class HubWithOwnProxy(Hub):
    """Under `internal_ssl` the proxy needs certificates that the hub makes, so the hub runs it."""

    def __enter__(self):
        programs = binaries.install()
        command = [str(programs / "node"), str(programs / "configurable-http-proxy")]
        self.config += f"""
c.ConfigurableHTTPProxy.should_start = True
c.ConfigurableHTTPProxy.command = {command!r}
c.ConfigurableHTTPProxy.api_url = c.ConfigurableHTTPProxy.api_url.replace("http:", "https:")
"""
        self.directory.mkdir()
        with self._stack:
            self._stack.callback(lambda: print(self.log.read_text()))
            self._stack.callback(self.kill)
            self.start()
            self._stack = self._stack.pop_all()
        return self


@pytest.mark.soak
def test_two_hubs_share_a_gpu_and_one_uses_internal_ssl(cluster, start_hub, tmp_path):
    cluster.add_node("gpu", gpus=1)
    other = f"{cluster.namespace}-other"
    cluster.ensure_namespace(other)
    [port] = free_ports(1)
    config = f"""
        # The hub would ask DNS for this machine's name, to put in its certificate.
        import socket; socket.getfqdn = lambda *_: "localhost"
        c.JupyterHub.services = []
        c.JupyterHub.internal_ssl = True
        c.KubeSpawner.cmd = {tls_notebook.COMMAND!r}
        c.KubeSpawner.port = {port}
        c.KubeSpawner.secret_mount_path = "{tmp_path}/ssl/"
        c.KubeSpawner.ssl_alt_names_include_local = True
        c.KubeSpawner.get_pod_url = lambda spawner, pod: "https://{LOOPBACK}:{port}"
    """
    plain = start_hub(f"gpu_spawner.hub.configure(c, dispatcher_args=['--namespace={other}'])")
    with HubWithOwnProxy(
        tmp_path / "hub", cluster.kubeconfig, other, config=hub_config(config, lab=False)
    ) as process:
        secure = HubDriver(process)
        plain.start("ada", {"gpu": 1})
        plain.wait_until_ready("ada")
        secure.start("ada", {"gpu": 1})
        eventually(lambda: cluster.list("AppWrapper", other))
        reaches(cluster, "jupyter-ada", other, reason="waits-for-capacity")
        assert plain.server("ada")["ready"]

        plain.stop("ada")
        pod = eventually(lambda: cluster.get("Pod", "jupyter-ada", other))
        [name] = [one["secret"]["secretName"] for one in pod["spec"]["volumes"] if "secret" in one]
        certificates = eventually(lambda: cluster.get("Secret", name, other))
        mount(certificates, tmp_path / "ssl")
        secure.wait_until_ready("ada")
        assert secure.request("GET", "/user/ada/").status_code == 204
        for owned in (certificates, *cluster.list("Service", other)):
            assert owned["metadata"]["ownerReferences"][0]["uid"] == pod["metadata"]["uid"]


def test_a_hub_whose_spawner_is_not_ours_says_so(start_either_hub):
    hub = start_either_hub("""
        c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
        c.JupyterHub.services = []
    """)
    eventually(lambda: "gpu-spawner is loaded, but the spawner is KubeSpawner" in hub.log())


def test_a_bad_setting_stops_the_hub_and_is_named(cluster, tmp_path):
    hub = Hub(tmp_path, cluster.kubeconfig, cluster.namespace, config="c.GPUSpawner.teams = 3")
    with pytest.raises(DemoError, match="exited with status 1"), hub:
        eventually(hub.check)
    assert "The setting GPUSpawner.teams is wrong" in hub.log.read_text()
    assert "Traceback" not in hub.log.read_text()
