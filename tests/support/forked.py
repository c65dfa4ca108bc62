"""Start a hub or a dispatcher by forking a Python that has already imported their libraries.

Those imports are half of what a hub costs in a test, and most of what a dispatcher costs. A fork
is a process of its own under the same tether, and ends as any Python does. The demo's hubs and
every hub's own dispatcher still start from nothing, so that is tested too.

Run as a script, this is the server that forks. It ends when its standard input closes.
"""

import gc
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing import connection
from pathlib import Path

from gpu_spawner.demo import tether
from gpu_spawner.demo.process import Process

#: `make test` puts JupyterHub 5 here, to be laid over the installed 6.
JUPYTERHUB_5 = Path(sys.prefix) / "jupyterhub5"

# None of these may import JupyterHub, whose version each hub chooses.
_LIBRARIES = (
    "aiohttp.web",
    "alembic.command",
    "alembic.config",
    "click",
    "cryptography.fernet",
    "jinja2",
    "jupyter_events",
    "kubernetes_asyncio",
    "oauthlib.oauth2",
    "prometheus_client",
    "pydantic.main",
    "requests",
    "sqlalchemy.dialects.sqlite",
    "sqlalchemy.orm",
    "tenacity",
    "tornado.httpclient",
    "tornado.web",
    "traitlets.config",
)
_OURS = ("gpu_spawner.core", "gpu_spawner.formats")
_LONGEST_REQUEST = 1 << 16


def can_fork(command, env):
    """Any other variable might be one that Python or a library reads only as it starts."""
    others = {name for name in env if not name.startswith("GPU_SPAWNER_")}
    return (
        command[:2] in ([sys.executable, "-m"], [sys.executable, "-P"])
        and others <= {"KUBECONFIG", "LANG", "PATH", "PYTHONPATH"}
        and env.get("PYTHONPATH") in (None, str(JUPYTERHUB_5))
    )


class Forked:
    """Like the `Popen` of a tether that runs `python -m MODULE ...` or `python -P SCRIPT ...`."""

    def __init__(self, command, *, env, output, cwd):
        self.returncode = None
        tether_input, ours = os.pipe()
        self.stdin = os.fdopen(ours, "wb")
        self._answers, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = json.dumps([command[1:], env, cwd], default=str).encode()
            socket.send_fds(_server(), [request], [tether_input, output.fileno(), theirs.fileno()])
            os.close(tether_input)
        self.pid, self._program = json.loads(self._answers.recv(64))

    def poll(self, timeout=0):
        if self.returncode is None and connection.wait([self._answers], timeout):
            with self._answers:
                self.returncode = int(self._answers.recv(64))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(f"process {self._program}", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            # The tether may have reaped it, and be about to say so.
            with suppress(ProcessLookupError):
                os.kill(self._program, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.stdin.close()


class ForkedProcess(Process):
    """A `Process` that is forked if it can be."""

    def __init__(self, name, command, *, log, env):
        if can_fork(command, env):
            self.name, self.log = name, log
            with log.open("ab") as output:
                self._tether = Forked(command, env=env, output=output, cwd=log.parent)
        else:
            super().__init__(name, command, log=log, env=env)


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, "-P", __file__]
    # Nobody waits for it, which Popen would warn of.
    with theirs, warnings.catch_warnings(action="ignore", category=ResourceWarning):
        subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env={})
    return ours


def _import_libraries():
    gc.disable()
    for name in _LIBRARIES:
        import_module(name)
    for name in _OURS:
        for module in pkgutil.walk_packages(import_module(name).__path__, f"{name}."):
            import_module(module.name)
    # These read KUBECONFIG as they are imported, so each fork imports them anew.
    for name in [name for name in sys.modules if name.startswith("kubernetes_asyncio.config")]:
        del sys.modules[name]
    gc.freeze()
    gc.enable()


def _serve():
    """Return only in a fork, with the arguments that it is to run and their environment."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody need reap the tethers
    requests = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(requests, _LONGEST_REQUEST, 3))[0]:
        request, descriptors, *_ = received
        if not os.fork():
            requests.close()
            _fork_under_tether(*descriptors)
            return json.loads(request)
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def _fork_under_tether(tether_input, output, answers):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for source, target in ((tether_input, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    tether.prepare()
    if program := os.fork():
        # If the test's process has gone, the program must still be ended.
        with suppress(BrokenPipeError):
            os.write(answers, json.dumps([os.getpid(), program]).encode())
        with suppress(BrokenPipeError):
            os.write(answers, str(tether.follow(program)).encode())
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(nothing := os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (tether_input, output, answers, nothing):
        os.close(descriptor)


def _run(arguments, env, cwd):
    option, target, *_ = arguments
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = arguments[1:]
    sys.path[:0] = filter(None, [option == "-m" and cwd, env.get("PYTHONPATH")])
    import_module("kubernetes_asyncio.config")
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    _import_libraries()
    _run(*_serve())
