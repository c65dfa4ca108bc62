"""Use a real Jupyter server: in a browser, with the extension from lab/, or through a kernel."""

import json
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import pytest
import websocket
from playwright.sync_api import Locator, Page, expect

from gpu_spawner.demo.process import LOOPBACK
from tests.support.browser import log_in
from tests.support.hub import HubDriver
from tests.support.waiting import eventually

#: In milliseconds. A small, busy machine is slow to start JupyterLab.
PATIENCE = 120_000
_INSTALLED = Path(sys.prefix, "share/jupyter/labextensions/gpu-spawner-lab")
# A browser's notifications cannot be read back, so the page keeps a list of those that it raised.
_RECORD_NOTIFICATIONS = """
    window.raised = [];
    window.Notification = class {
        static permission = localStorage.permission ?? "default";
        static async requestPermission() { this.permission = localStorage.permission = "granted"; }
        constructor(title, { body }) { raised.push(body); }
    };
"""
# A dialog that a typed space closes is gone too soon to be looked for.
_COUNT_DIALOGS = """
    window.dialogsOpened = 0;
    new MutationObserver((changes) => {
        for (const { addedNodes } of changes)
            for (const node of addedNodes) if (node.matches?.(".jp-Dialog")) dialogsOpened++;
    }).observe(document, { childList: true, subtree: true });
"""

# Under CI a skip would hide a broken build.
needs_extension = pytest.mark.skipif(
    not _INSTALLED.exists() and os.environ.get("CI") != "true",
    reason="needs the JupyterLab extension, which `make test` builds and installs",
)


class LabTab:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.status = page.locator("#gpu-status")
        self.card = page.get_by_role("region", name="GPU")
        self.unsaved = self.card.locator(".gpu-card-unsaved")
        self.dialog = page.locator(".jp-Dialog")
        self.editor = page.locator(".jp-FileEditor .cm-content")
        self.verdict = self.dialog.get_by_role("status")
        self.jobs = page.get_by_role("region", name="Background jobs")
        self.endings = page.locator(".Toastify__toast", has_text="Show jobs")
        self.typed = ""
        page.set_default_timeout(PATIENCE)
        page.add_init_script(_RECORD_NOTIFICATIONS + _COUNT_DIALOGS)

    def open(self, hub: HubDriver, user: str, path: str) -> None:
        """Log in, and wait until the text file at this address can be edited."""
        log_in(self.page, hub, user, to=path)
        self.editor.wait_for()

    def type(self, text: str) -> None:
        self.editor.fill(text)

    def type_until(self, condition: Callable[[], object]) -> None:
        """Press real keys, wherever the focus is, and add them to `typed`."""

        def after_a_word() -> object:
            self.page.keyboard.type("a b ", delay=100)
            self.typed += "a b "
            return condition()

        eventually(after_a_word, PATIENCE / 1000)

    def dialogs_opened(self) -> int:
        return self.page.evaluate("dialogsOpened")

    def button(self, label: str) -> Locator:
        return self.card.get_by_role("button", name=label)

    def answer(self, label: str) -> None:
        self.dialog.get_by_role("button", name=label).click()

    def run_in_background(self, target: Locator) -> None:
        """Open the dialog from this element's context menu."""
        target.click(button="right")
        self.page.get_by_role("menuitem", name="Run in the background").click()

    def field(self, label: str) -> Locator:
        return self.dialog.get_by_label(label, exact=True)

    def job(self, name: str) -> Locator:
        """The panel's row of this name, such as "train, 7"."""
        return self.jobs.get_by_role("listitem", name=name, exact=True)

    def notifications(self) -> list[str]:
        return self.page.evaluate("raised")


def shows(part: Locator, text: str) -> None:
    __tracebackhide__ = True
    expect(part.filter(visible=True)).to_contain_text(text, timeout=PATIENCE)


def write(hub: HubDriver, server_url: str, name: str, text: str = "") -> None:
    content = {"type": "file", "format": "text", "content": text}
    hub.request("PUT", f"{server_url}api/contents/{name}", json=content).raise_for_status()


def read(hub: HubDriver, server_url: str, name: str) -> str:
    return hub.request("GET", f"{server_url}api/contents/{name}").json()["content"]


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
