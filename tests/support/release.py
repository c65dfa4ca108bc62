"""A release, taken from this repository's history and run on today's dependencies."""

import configparser
import io
import shutil
import subprocess
import tarfile
from pathlib import Path

LAST = "a5d8d04"

_REPOSITORY = Path(__file__).resolve().parents[2]


class NotInHistory(Exception):
    """This is a shallow clone, or no clone at all."""


def install(directory: Path, commit: str) -> Path:
    """Unpack the release into `directory`, and return it, to be put on PYTHONPATH.

    `python -m` and `python -c` look in the working directory first, where they may find today's
    code. Pass `-P`, or use `environment`.
    """
    with tarfile.open(fileobj=io.BytesIO(_archive(commit))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
    _write_metadata(directory)
    return directory


def environment(directory: Path) -> dict[str, str]:
    """The variables under which Python imports the release in `directory`, wherever it starts."""
    return {"PYTHONPATH": str(directory), "PYTHONSAFEPATH": "1"}


def _archive(commit: str) -> bytes:
    paths = ("gpu_spawner", "jupyterhub_config.d", "setup.cfg", "deploy")
    git = ["git", "-C", str(_REPOSITORY)]
    lookup = [*git, "cat-file", "-e", f"{commit}^{{commit}}"]
    if not shutil.which("git") or subprocess.run(lookup, capture_output=True).returncode:
        raise NotInHistory(
            f"needs git, and commit {commit} in the history. In a shallow clone, run "
            f"`git fetch --unshallow`."
        )
    return subprocess.check_output([*git, "archive", commit, *paths])


def _write_metadata(directory: Path) -> None:
    """JupyterHub finds the spawner by its entry point, which must be the release's too."""
    setup = configparser.ConfigParser()
    setup.read(directory / "setup.cfg")
    name, version = setup["metadata"]["name"], setup["metadata"]["version"]
    info = directory / f"gpu_spawner-{version}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    groups = setup["options.entry_points"].items()
    (info / "entry_points.txt").write_text("".join(f"[{g}]{lines}\n" for g, lines in groups))
