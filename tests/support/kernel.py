"""Run code in a real Jupyter server's kernel, as a front end does."""

import json
import uuid
from contextlib import closing

import websocket

from gpu_spawner.demo.process import LOOPBACK
from tests.support.hub import HubDriver

_TIMEOUT_SECONDS = 120


def start_kernel(hub: HubDriver, user: str) -> str:
    """Return the path of a new kernel in this user's server."""
    kernels = f"/user/{user}/api/kernels"
    response = hub.request("POST", kernels)
    assert response.ok, response.text
    return f"{kernels}/{response.json()['id']}"


def execute(hub: HubDriver, kernel: str, code: str) -> str:
    """Return the value of the code's last expression, as a notebook would show it."""
    header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
    request = {
        "channel": "shell",
        "header": header | {"session": uuid.uuid4().hex, "username": ""},
        "parent_header": {},
        "metadata": {},
        "content": {"code": code, "silent": False},
    }
    channels = websocket.create_connection(
        f"{hub.url.replace('http', 'ws', 1)}{kernel}/channels",
        header={"Authorization": f"token {hub.process.token}"},
        http_no_proxy=[LOOPBACK],
        timeout=_TIMEOUT_SECONDS,
    )
    with closing(channels):
        channels.send(json.dumps(request))
        while True:
            message = json.loads(channels.recv())
            if message["parent_header"].get("msg_id") == header["msg_id"]:
                assert message["msg_type"] != "error", message["content"]
                if message["msg_type"] == "execute_result":
                    return message["content"]["data"]["text/plain"]
