"""TCP ports on the loopback interface."""

import http.client
import socket
from contextlib import ExitStack, closing

from gpu_spawner.demo.errors import BadInputError

LOOPBACK = "127.0.0.1"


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
    """Whether an HTTP server there answers a GET of `path` with 200."""
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=5)) as connection:
        try:
            connection.request("GET", path)
            return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False
