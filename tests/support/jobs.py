"""Drive a user's background jobs through the hub's routes."""

from pathlib import Path

from gpu_spawner.formats.kind import Json
from tests.support.hub import HubDriver
from tests.support.waiting import PATIENCE, eventually

JOBS_ON = "c.GPUSpawner.max_jobs_per_user = 2000\n"


def until_file(name: str, then: str = "") -> list[str]:
    """A command that runs until the test makes this file in the user's home."""
    return ["sh", "-c", f'until [ -e "$HOME/{name}" ]; do sleep 0.1; done; {then}']


class Jobs:
    """It creates the user, and has a token like that of their default server."""

    def __init__(self, hub: HubDriver, user: str, pods: Path) -> None:
        """`pods` is the kubelet's directory for the test's namespace."""
        hub.create_user(user)
        scopes = [f"access:servers!server={user}/"]
        made = hub.api("POST", f"/users/{user}/tokens", json={"scopes": scopes})
        assert made.ok, made.text
        self.hub, self.user, self.token = hub, user, made.json()["token"]
        self.home = pods / f"jupyter-{user}"
        self.home.mkdir(parents=True, exist_ok=True)

    def send(self, method: str, path: str = "", of: str = "", **options):
        headers = {"Authorization": f"token {self.token}"}
        route = f"/gpus/users/{of or self.user}/jobs{path}"
        return self.hub.api(method, route, headers=headers, **options)

    def submit(self, command=None, **fields) -> list[Json]:
        response = self.send("POST", json={"command": command, **fields})
        assert response.status_code == 201, response.text
        return response.json()

    def run(self, command=None, **fields) -> int:
        """Submit one job, and return its id."""
        [job] = self.submit(command, **fields)
        return job["id"]

    def refusal(self, command=("true",), **fields) -> str:
        response = self.send("POST", json={"command": command, **fields})
        assert 400 <= response.status_code < 500, response.text
        return response.json()["message"]

    def all(self) -> list[Json]:
        response = self.send("GET")
        assert response.ok, response.text
        return response.json()

    def get(self, id_: int) -> Json:
        response = self.send("GET", f"/{id_}")
        assert response.ok, response.text
        return response.json()

    def reaches(self, id_: int, state: str, saying: str = "", timeout=PATIENCE, **fields) -> Json:
        """Wait until the job is in this state, with these words in its message."""
        job: Json = {}

        def matches():
            job.update(self.get(id_))
            wanted = job["state"] == state and saying in job["message"]
            assert wanted or job["state"] in ("waiting", "running"), job
            return wanted and fields.items() <= job.items()

        try:
            eventually(matches, timeout)
        except AssertionError:
            raise AssertionError(
                f"Job {id_} never was {state} {saying!r} {fields}: {job}"
            ) from None
        return job

    def cancel(self, id_: int) -> None:
        assert self.send("DELETE", f"/{id_}").status_code == 204

    def log(self, id_: int) -> str:
        file = self.home / self.get(id_)["log"]
        return file.read_text() if file.exists() else ""
