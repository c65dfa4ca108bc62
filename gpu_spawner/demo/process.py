"""Child processes that cannot outlive this one, and the loopback ports that they listen on."""

import http.client
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Self

import psutil

from gpu_spawner.demo import tether
from gpu_spawner.demo.errors import BadInputError, DemoError

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05


class Process:
    """Starts `command` at once, with only the given environment. Leaving the context kills it."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.name = name
        self.log = log
        with log.open("ab") as output:
            self._tether = subprocess.Popen(
                [sys.executable, "-P", tether.__file__, *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env or {},
                cwd=cwd or log.parent,
                # Ctrl-C must reach only us, so that we can stop things in order.
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.kill()

    @property
    def exit_status(self) -> int | None:
        """None while the process runs; 128 plus the signal's number if one ended it."""
        return self._tether.poll()

    def check(self) -> None:
        """Raise `DemoError` if the process has ended."""
        if (status := self.exit_status) is not None:
            raise DemoError(f"{self.name} exited with status {status}. See {self.log}")

    def wait_until(self, ready: Callable[[], object], timeout: float = 120) -> None:
        """Wait for `ready()` to be true, giving up as soon as the process ends."""
        deadline = time.monotonic() + timeout
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise DemoError(f"{self.name} was not ready in {timeout:g} s. See {self.log}")
            time.sleep(_POLL_SECONDS)

    def wait(self) -> int:
        """Wait for the process and its descendants to end, and return its exit status."""
        return self._tether.wait()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend the process for the block. Its connections stay open, and it answers on none."""
        [child] = psutil.Process(self._tether.pid).children()
        child.suspend()
        try:
            yield
        finally:
            child.resume()

    def stop(self, grace: float) -> None:
        """Send SIGTERM, and SIGKILL after `grace` seconds."""
        try:
            self._tether.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._tether.wait(grace)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the process and its descendants, and wait until they are gone."""
        assert self._tether.stdin is not None
        self._tether.stdin.close()
        self._tether.wait()


class Component(ABC):
    """A part of the demo whose processes run for one `with` block, with its files in `directory`.

    If it fails to start, whatever it had started is killed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._stack:
            self._launch()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    @abstractmethod
    def _launch(self) -> None: ...

    def _run(self, name: str, command: Sequence[str | Path], log: str, **env: str) -> Process:
        return self._stack.enter_context(Process(name, command, log=self.directory / log, env=env))


def free_ports(count: int) -> list[int]:
    """Return distinct ports that nothing listens on."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def require_free(port: int) -> None:
    """Raise `BadInputError` unless a server could listen on `port`."""
    with socket.socket() as probe:
        # As servers do, so that a previous run's closing connections do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError as error:
            raise BadInputError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from error


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def answers(port: int, path: str) -> bool:
    """Return whether an HTTP server on this port answers a GET of `path` with 200."""
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False
