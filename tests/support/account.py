"""A server's status, read with no more rights than a JupyterLab tab has."""

import requests

from gpu_spawner.formats.kind import Json
from tests.support.hub import HubDriver
from tests.support.waiting import eventually


class Tab:
    """It waits until the server is ready. `caller` is whose tab it is, if not the owner's."""

    def __init__(self, hub: HubDriver, user: str, server: str = "", caller: str = "") -> None:
        hub.wait_until_ready(user, server)
        self._hub, self._server = hub, f"{user}/{server}"
        scopes = [f"access:servers!server={self._server}"]
        made = hub.api("POST", f"/users/{caller or user}/tokens", json={"scopes": scopes})
        assert made.ok, made.text
        self._headers = {"Authorization": f"token {made.json()['token']}"}

    def account(self) -> Json:
        response = self._send("GET", "server")
        assert response.ok, response.text
        return response.json()

    def reaches(self, state: str) -> Json:
        return eventually(lambda: (found := self.account())["state"] == state and found)

    def post(self, action: str) -> requests.Response:
        return self._send("POST", action)

    def _send(self, method: str, route: str) -> requests.Response:
        return request(self._hub, f"/hub/api/gpu/{route}/{self._server}", method, self._headers)


def request(
    hub: HubDriver, path: str, method: str = "GET", headers: Json | None = None
) -> requests.Response:
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, hub.url + path, headers=headers, timeout=120)


def actions(status: Json) -> list[str]:
    return [action["name"] for action in status["actions"]]
