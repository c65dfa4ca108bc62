"""Run a command so that nothing it starts outlives it, or the process that asked for it.

    python tether.py COMMAND [ARGUMENT...]

The parent holds this script's standard input open. The kernel closes that pipe however the parent
ends, SIGKILL included, and the command is then killed. SIGTERM is passed on to the command.

A process group would not do: Jupyter kernels and JupyterHub's services leave theirs.
"""

import ctypes
import os
import signal
import sys
import threading

_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGCHLD, signal.SIGHUP, signal.SIGTERM}
_COMMAND_NOT_FOUND = 127


def main(command: list[str]) -> int:
    """Return the command's exit status as a shell would report it."""
    prepare()
    try:
        child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigmask=(),
            setsigdef=(signal.SIGINT, signal.SIGPIPE),
        )
    except OSError as error:
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        return _COMMAND_NOT_FOUND
    return follow(child)


def prepare() -> None:
    """Get ready to start the child, which must unblock its signals."""
    # Orphaned descendants become our children rather than init's, so that we can find them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def follow(child: int) -> int:
    """Wait for the child, kill whatever it leaves behind, and return its exit status."""
    threading.Thread(target=_hang_up_with_parent, daemon=True).start()
    status = _wait_for(child)
    _kill_descendants()
    return status if status >= 0 else 128 - status


def _hang_up_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGHUP)


def _wait_for(child: int) -> int:
    while True:
        match signal.sigwait(_SIGNALS):
            case signal.SIGTERM:
                os.kill(child, signal.SIGTERM)
            case signal.SIGHUP:
                os.kill(child, signal.SIGKILL)
        # One SIGCHLD can stand for several exits, those of adopted orphans among them.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])


def _kill_descendants() -> None:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return
    # Most commands leave nothing behind, and this import would double what their tether costs.
    import psutil

    # Each round hands us the next generation.
    while children := psutil.Process().children():
        for child in children:
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
