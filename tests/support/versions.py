"""Running a test on each major version of JupyterHub that we support.

`start_hub` starts the installed JupyterHub 6. With `start_either_hub`, `make test` takes 5, which
Zero to JupyterHub ships, and `make soak` takes 6.
"""

import os

import pytest

from tests.support.forked import JUPYTERHUB_5

#: For a test with `start_either_hub`: `make test` takes 6, and `make soak` takes 5.
newest_hub_first = pytest.mark.parametrize(
    "start_either_hub",
    [6, pytest.param(5, marks=pytest.mark.soak)],
    indirect=True,
    ids="hub{}".format,
)


def on_jupyterhub_5(env):
    """Return `env`, changed so that a hub which is given it runs JupyterHub 5."""
    if not JUPYTERHUB_5.is_dir():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("JupyterHub 5 is not installed. `make test` installs it.")
    paths = filter(None, [str(JUPYTERHUB_5), env.get("PYTHONPATH")])
    return env | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(params=[5, pytest.param(6, marks=pytest.mark.soak)], ids="hub{}".format)
def start_either_hub(request, start_hub):
    def start(config="", env=None, **options):
        if request.param == 5:
            env = on_jupyterhub_5(env or {})
        hub = start_hub(config, env=env, **options)
        assert hub.api("GET", "/").json()["version"].startswith(f"{request.param}.")
        return hub

    return start
