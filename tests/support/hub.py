"""Drive a real hub through its REST API, as its admin or from a user's tab."""

import json
from collections.abc import Iterator
from textwrap import dedent
from urllib.parse import quote

import requests

from gpu_spawner.demo.hub import Hub
from gpu_spawner.formats.kind import Json
from tests.support import fake_notebook
from tests.support.waiting import eventually

_TIMEOUT_SECONDS = 120


def hub_config(config: str, *, lab: bool) -> str:
    """Test defaults, then the test's own `config`, which may be indented."""
    # Otherwise the hub holds its answer to a queued spawn for 10 s. With 0 it would answer before
    # a spawn that fails at once has done so.
    lines = ["c.JupyterHub.tornado_settings.update({'slow_spawn_timeout': 1})"]
    if not lab:
        lines.append(f"c.Spawner.cmd = {fake_notebook.COMMAND!r}")
    return "\n".join([*lines, dedent(config)])


def with_dispatcher_args(*args: str) -> str:
    return f"gpu_spawner.hub.configure(c, dispatcher_args={args!r})\n"


class HubDriver:
    """`server` is a named server's name, or "" for the default one."""

    def __init__(self, process: Hub) -> None:
        self.process = process
        self.url = process.url
        self.password = process.password

    def request(self, method: str, path: str, **options: object) -> requests.Response:
        """Send a request with the admin's token. `path` is relative to the hub's public address."""
        with requests.Session() as session:
            session.trust_env = False
            session.headers["Authorization"] = f"token {self.process.token}"
            return session.request(method, self.url + path, timeout=_TIMEOUT_SECONDS, **options)

    def api(self, method: str, path: str, **options: object) -> requests.Response:
        return self.request(method, f"/hub/api{path}", **options)

    def page_as(self, user: str, path: str) -> requests.Response:
        """Log in through the form, with no browser, and land on `path`."""
        with requests.Session() as session:
            session.trust_env = False
            session.get(f"{self.url}/hub/login")
            form = {"username": user, "password": self.password, "_xsrf": session.cookies["_xsrf"]}
            return session.post(f"{self.url}/hub/login", params={"next": path}, data=form)

    def create_user(self, user: str) -> None:
        """Create the user, unless they exist."""
        response = self.api("POST", _user_path(user))
        assert response.status_code in (201, 409), response.text

    def user(self, user: str) -> Json:
        response = self.api("GET", _user_path(user))
        assert response.ok, response.text
        return response.json()

    def server(self, user: str, server: str = "") -> Json | None:
        """The server's model while it is pending or running, else None."""
        return self.user(user)["servers"].get(server)

    def start(self, user: str, options: Json | None = None, server: str = "") -> requests.Response:
        """Ask for a server, creating the user if need be. The answer is not checked."""
        self.create_user(user)
        return self.api("POST", _server_path(user, server), json=options)

    def refusal(self, user: str, options: Json | None = None, server: str = "") -> str:
        """Why a start is refused, whether the hub's answer or the progress stream says it."""
        response = self.start(user, options, server)
        # While it clears up after a failed start, the hub answers 201 and has no progress to give.
        if response.ok:
            last = eventually(lambda: list(self.progress(user, server)))[-1]
            assert last.get("failed"), last
            return last["message"].removeprefix("Spawn failed: ")
        assert response.status_code == 400, response.text
        return response.json()["message"]

    def wait_until_ready(self, user: str, server: str = "", timeout: float = 120) -> Json:
        """Return the server's model, or fail as soon as its spawn does."""

        def ready() -> Json | None:
            model = self.server(user, server)
            assert model, f"{user}'s server is not starting: {list(self.progress(user, server))}"
            return model if model["ready"] else None

        return eventually(ready, timeout)

    def stop(self, user: str, server: str = "") -> None:
        """Stop a server and wait until it has gone."""
        response = self.api("DELETE", _server_path(user, server))
        assert response.ok, response.text
        eventually(lambda: self.server(user, server) is None)

    def progress(self, user: str, server: str = "") -> Iterator[Json]:
        """Yield a spawn's events as they come, until it is ready or has failed."""
        with self.api("GET", f"{_server_path(user, server)}/progress", stream=True) as response:
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))

    def log(self) -> str:
        """Everything that the hub and its managed services have logged, across restarts."""
        return self.process.log.read_text()

    def restart(self, *, kill: bool = False) -> None:
        if kill:
            self.process.kill()
        else:
            self.process.stop()
        self.process.start()


def _user_path(user: str) -> str:
    return f"/users/{quote(user, safe='')}"


def _server_path(user: str, server: str) -> str:
    return _user_path(user) + (f"/servers/{quote(server, safe='')}" if server else "/server")


class Tab:
    """It waits until the server is ready. `caller` is whose tab it is, if not the owner's."""

    def __init__(self, hub: HubDriver, user: str, server: str = "", caller: str = "") -> None:
        hub.wait_until_ready(user, server)
        self._hub, self._server = hub, f"{user}/{server}"
        scopes = [f"access:servers!server={self._server}"]
        made = hub.api("POST", f"/users/{caller or user}/tokens", json={"scopes": scopes})
        assert made.ok, made.text
        self._headers = {"Authorization": f"token {made.json()['token']}"}

    def status(self) -> Json:
        response = self._send("GET", "server")
        assert response.ok, response.text
        return response.json()

    def reaches(self, state: str) -> Json:
        return eventually(lambda: (found := self.status())["state"] == state and found)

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
