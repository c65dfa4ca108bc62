"""A hub that chooses our spawner is set up before it serves, and any other is left alone."""

import re
import subprocess
import sys
from textwrap import dedent

import pytest
import requests

from gpu_spawner.hub import GPUSpawner
from gpu_spawner.queue.metrics import GAUGES
from tests.support.waiting import eventually

WAYS_TO_CHOOSE = {
    "entry point": "c.JupyterHub.spawner_class = 'gpu'",
    "import string": "c.JupyterHub.spawner_class = 'gpu_spawner.GPUSpawner'",
    "class": "import gpu_spawner; c.JupyterHub.spawner_class = gpu_spawner.GPUSpawner",
    # The hub imports this subclass before it reads its config, which never names our package.
    "subclass with its own entry point": "c.JupyterHub.spawner_class = 'site'",
}


@pytest.fixture
def no_drop_in(monkeypatch, tmp_path):
    """Hubs start without the drop-in file, so nothing calls `configure` for them."""
    monkeypatch.setattr("gpu_spawner.demo.hub._drop_in_directory", lambda: tmp_path / "none")


@pytest.fixture
def site_package(tmp_path):
    """A directory with an installed package, which offers the spawner `site`."""
    (tmp_path / "site_spawner.py").write_text(
        "from gpu_spawner import GPUSpawner\nclass SiteSpawner(GPUSpawner): pass\n"
    )
    metadata = tmp_path / "site_spawner-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: site-spawner\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[jupyterhub.spawners]\nsite = site_spawner:SiteSpawner\n"
    )
    return tmp_path


def run_python(script, directory):
    """Run in a new interpreter, since this one has long since imported everything."""
    command = [sys.executable, "-c", dedent(script)]
    env = {"KUBECONFIG": str(directory / "no-cluster")}
    result = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def serves_the_gpu_page(hub):
    return hub.request("GET", "/hub/gpus", allow_redirects=False).status_code != 404


def home_page(hub):
    with requests.Session() as session:
        session.trust_env = False
        login = f"{hub.url}/hub/login?next=/hub/home"
        session.get(login)
        fields = {"username": "ada", "password": hub.password, "_xsrf": session.cookies["_xsrf"]}
        response = session.post(login, data=fields)
    assert response.url.endswith("/hub/home"), response.text
    return response.text


def test_importing_our_package_changes_nothing_of_upstreams(tmp_path):
    run_python(
        """
        import sys
        import jupyterhub.app, kubespawner

        modules = [
            module for name, module in sys.modules.items()
            if name.partition(".")[0] in ("jupyterhub", "kubespawner")
        ]
        classes = [
            value for module in modules for value in vars(module).values()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        before = {owner: dict(vars(owner)) for owner in [*modules, *classes]}

        import gpu_spawner.hub

        for owner, old in before.items():
            new = vars(owner)
            changed = [name for name in {*old, *new} if old.get(name) is not new.get(name)]
            assert not changed, (owner, changed)
        """,
        tmp_path,
    )


def test_a_hub_with_another_spawner_has_nothing_of_ours_on_its_application(tmp_path):
    run_python(
        """
        import asyncio, sys
        from jupyterhub.app import JupyterHub

        app = JupyterHub.instance()
        asyncio.run(app.initialize(["--JupyterHub.spawner_class=kubespawner.KubeSpawner"]))

        assert "gpu_spawner.hub" in sys.modules, "the hub imports every installed spawner"
        assert not [name for name in vars(app) if name.startswith("init_")]
        assert not app.tornado_application.settings["template_vars"]
        """,
        tmp_path,
    )


# Each starts a hub. The middle two differ from the first only in how traitlets finds the class.
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(config, id=way, marks=() if "entry point" in way else pytest.mark.soak)
        for way, config in WAYS_TO_CHOOSE.items()
    ],
)
def test_choosing_the_class_is_enough(config, cluster, start_either_hub, no_drop_in, site_package):
    cluster.add_node("gpu", gpus=1)
    hub = start_either_hub(config, env={"PYTHONPATH": str(site_package)})

    # Nobody has logged in or asked for a server yet, so the hub has made no Spawner object.
    assert serves_the_gpu_page(hub)
    # The task that runs the reconciler publishes these gauges first.
    gauge = re.compile(rf"^gpu_spawner_({'|'.join(GAUGES)})\b", re.MULTILINE)
    eventually(lambda: gauge.search(hub.request("GET", "/hub/metrics").text))
    assert 'href="/hub/gpus"' in home_page(hub)


@pytest.mark.soak
def test_choosing_the_class_is_enough_for_the_start_up_checks(tmp_path):
    run_python(
        """
        import asyncio, pytest
        from jupyterhub.app import JupyterHub

        flags = ["--JupyterHub.spawner_class=gpu", "--GPUSpawner.gpu_setting=plenty"]
        with pytest.raises(SystemExit, match="1"):
            asyncio.run(JupyterHub.instance().initialize(flags))
        """,
        tmp_path,
    )


@pytest.mark.soak
def test_a_class_that_is_noticed_only_after_the_hub_is_built_still_sets_it_up(tmp_path):
    run_python(
        """
        import asyncio
        from jupyterhub.app import JupyterHub
        from gpu_spawner import GPUSpawner

        async def main():
            app = JupyterHub.instance()
            await app.initialize([])
            app.spawner_class = GPUSpawner
            GPUSpawner.section_names()  # as traitlets does to configure a new Spawner object
            assert "announcement_home" in app.tornado_application.settings["template_vars"]

        asyncio.run(main())
        """,
        tmp_path,
    )


@pytest.mark.parametrize("configured", [False, True], ids=["installed", "configured"])
@pytest.mark.soak
def test_another_spawner_gets_no_pages_and_a_warning_only_after_configure(
    configured, start_either_hub, no_drop_in
):
    configure = "import gpu_spawner.hub; gpu_spawner.hub.configure(c, dispatcher=False)\n"
    hub = start_either_hub(configure * configured + "c.JupyterHub.spawner_class = 'simple'")

    assert not serves_the_gpu_page(hub)
    assert "/hub/gpus" not in home_page(hub)
    assert hub.log().count("gpu-spawner is loaded, but the spawner is") == configured


def test_a_subclass_can_be_renamed():
    class Made(GPUSpawner):
        pass

    Made.__name__ = "Site"
    assert Made.__name__ == "Site"
