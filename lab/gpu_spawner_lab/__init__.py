"""A Jupyter Server extension that reports this server's GPU use, and serves the files of jobs."""

from __future__ import annotations

import os
from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    if os.environ.get("JUPYTERHUB_API_TOKEN") and os.environ.get("JUPYTERHUB_USER"):
        from gpu_spawner_lab.reporter import Reporter

        # By this, `gpu run` tells the variables that a user has set from the server's own.
        os.environ["GPU_SPAWNER_SERVER_PID"] = str(os.getpid())
        Reporter(os.environ, server.log).start()

        from gpu_spawner_lab.job_files import add_routes

        add_routes(server.web_app)
