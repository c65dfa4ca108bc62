"""The programs that the demo runs, installed once per user from conda-forge.

`python -m gpu_spawner.demo.binaries COMMAND...` runs a command with them first on its PATH. The
Makefile gets Node.js this way.
"""

import asyncio
import fcntl
import hashlib
import logging
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import platformdirs
import rattler
from rattler import exceptions

from gpu_spawner.demo.errors import DemoError, require_linux

log = logging.getLogger(__name__)

PACKAGES = (
    "configurable-http-proxy==5.2.0",
    "etcd==3.4.16",
    "kubernetes-client==1.34.3",
    "kubernetes-server==1.34.3",
)
CHANNEL_VARIABLE = "GPU_SPAWNER_DEMO_CHANNEL"


def install(packages: Sequence[str] = PACKAGES) -> Path:
    """Return the directory that holds the programs, downloading them on first use."""
    require_linux()
    cache = platformdirs.user_cache_path("gpu-spawner")
    prefix = cache / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    # Written last, so that an interrupted install is never taken for a finished one.
    finished = prefix / ".finished"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not finished.exists():
                _install_afresh(packages, prefix, downloads=cache / "downloads")
                finished.touch()
    except OSError as error:
        raise DemoError(
            f"Cannot install into {cache}: {error.strerror}. Set XDG_CACHE_HOME to another place."
        ) from error
    return prefix / "bin"


def _install_afresh(packages: Sequence[str], prefix: Path, downloads: Path) -> None:
    channel = os.environ.get(CHANNEL_VARIABLE, "conda-forge")
    names = ", ".join(package.partition("=")[0] for package in packages)
    log.info("Downloading %s (only once)", names)
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        asyncio.run(_download(channel, packages, prefix, downloads))
    except (exceptions.SolverError, exceptions.DetectVirtualPackageError) as error:
        raise DemoError(
            f"{channel} has no {names} for this system ({platform.machine()}). "
            "Use x86-64 Linux with glibc 2.28 or later."
        ) from error
    except (
        exceptions.FetchRepoDataError,
        exceptions.GatewayError,
        exceptions.InstallerError,
        exceptions.InvalidChannelError,
        exceptions.IoError,
    ) as error:
        cause = str(error).strip().rpartition("\n")[2].strip().removeprefix("Caused by: ")
        raise DemoError(
            f"The download from {channel} failed ({cause}). "
            f"Check the network and try again, or set {CHANNEL_VARIABLE} to a mirror."
        ) from error
    shutil.rmtree(downloads, ignore_errors=True)


async def _download(channel: str, packages: Sequence[str], prefix: Path, downloads: Path) -> None:
    records = await rattler.solve(
        [channel],
        packages,
        gateway=rattler.Gateway(cache_dir=downloads / "index", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        programs = install()
    except DemoError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        # After a failed download, rattler's threads would abort an ordinary shutdown.
        os._exit(1)
    os.environ["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    os.execvp(sys.argv[1], sys.argv[1:])
