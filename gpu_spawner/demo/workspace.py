"""The demo's files, in a directory that may also hold the user's own."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from gpu_spawner.demo.credentials import write_private
from gpu_spawner.demo.errors import BadInputError


@dataclass(frozen=True, slots=True)
class Connection:
    """The content of demo.json. Scripts outside the project rely on these names."""

    url: str
    token: str
    kubeconfig: str
    namespace: str


class Workspace:
    """`state` lasts until the next run starts. `homes` holds users' work and is never emptied."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self.state = self.directory / "demo-state"
        self.homes = self.directory / "demo-homes"
        self._connection_file = self.directory / "demo.json"
        self._marker = self.state / ".made-by-gpu-spawner"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other demos out, and clear what the last run left."""
        with ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                lock = os.open(self.directory, os.O_RDONLY)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._reset()
            except BlockingIOError as error:
                raise self._unusable("another demo is running there") from error
            except OSError as error:
                raise self._unusable(str(error.strerror)) from error
            yield

    @contextmanager
    def announce(self, connection: Connection) -> Iterator[None]:
        """Keep demo.json in place for the block. It appears whole, since scripts poll for it."""
        draft = write_private(self.state / "demo.json", json.dumps(asdict(connection), indent=2))
        try:
            draft.replace(self._connection_file)
            yield
        finally:
            self._connection_file.unlink(missing_ok=True)

    def _reset(self) -> None:
        if self._connection_file.exists() and not _is_connection(self._connection_file):
            raise self._unusable(f"it has a {self._connection_file.name} of its own")
        if self.state.exists():
            if not self._marker.exists():
                raise self._unusable(f"it has a {self.state.name} of its own")
            shutil.rmtree(self.state)
        self._connection_file.unlink(missing_ok=True)
        self.state.mkdir(mode=0o700)
        self._marker.touch()

    def _unusable(self, reason: str) -> BadInputError:
        return BadInputError(f"Cannot use {self.directory}: {reason}. Choose another with --dir.")


def _is_connection(path: Path) -> bool:
    try:
        Connection(**json.loads(path.read_text()))
    except (TypeError, ValueError):
        return False
    return True
