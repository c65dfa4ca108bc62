"""Running a test on each major version of JupyterHub that we support.

`make test` takes the newest and `make soak` the other, unless the test names its versions.
"""

import os
import sys
from pathlib import Path

import pytest

# `make test` puts JupyterHub 5 here, to be laid over the installed 6.
_FIVE = Path(sys.prefix) / "jupyterhub5"


@pytest.fixture(params=[pytest.param(5, marks=pytest.mark.soak), 6], ids=["hub5", "hub6"])
def start_either_hub(request, start_hub):
    if request.param == 5 and not _FIVE.is_dir():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("JupyterHub 5 is not installed. `make test` installs it.")

    def start(config="", env=None, **options):
        env = dict(env or {})
        if request.param == 5:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_FIVE), env.get("PYTHONPATH")]))
        hub = start_hub(config, env=env, **options)
        assert hub.api("GET", "/").json()["version"].startswith(f"{request.param}.")
        return hub

    return start
