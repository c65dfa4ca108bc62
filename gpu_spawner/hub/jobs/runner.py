"""The first process of a job: it sends the command's output to a file, and passes signals on.

The hub gives this file's text to the image's own Python, so that an image needs no package of
ours. It may therefore use only the standard library of Python 3.8.
"""

from __future__ import annotations

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

# The hub reads these two from the pod's status. See `core.jobs.runs`.
LAST_WORDS = "gpu-job: "
RAN_BEFORE = "ran before"
CANNOT_START = 127

# SIGTERM is for the kernel. Papermill outlives it, and so saves the notebook once more.
PAPERMILL = """
import json, logging, signal, sys, papermill
signal.signal(signal.SIGTERM, lambda *_: None)
logging.basicConfig(level=logging.INFO, format="%(message)s")
papermill.execute_notebook(**json.loads(sys.argv[1]), progress_bar=False, log_output=True)
"""
HINTS = {
    b"CUDA out of memory": "It ran out of GPU memory.",
    b"HIP out of memory": "It ran out of GPU memory.",
    b"No module named 'papermill'": "Its image lacks papermill, which runs notebooks.",
}


class CannotStart(Exception):
    """The message is for the job's user."""


def main() -> int:
    job = json.loads(os.environ.pop("GPU_SPAWNER_JOB"))
    files, run = (
        Path.home() / os.environ.pop("GPU_SPAWNER_FILES"),
        os.environ.pop("GPU_SPAWNER_RUN"),
    )
    log_path, runs = Path(f"{files}.log"), files.parent / ".runs"
    try:
        runs.mkdir(parents=True, exist_ok=True)
        # Kueue and MCAD make a pod again after an eviction, and the hub may be down just then.
        (runs / run).touch(exist_ok=False)
        log = log_path.open("ab", buffering=0)
    except OSError as error:
        ran_before = isinstance(error, FileExistsError) and runs.is_dir()
        last_words(RAN_BEFORE if ran_before else f"Its log cannot be written: {error}.")
        return CANNOT_START
    start = log.tell()
    try:
        child = launch(job, files, log)
    except CannotStart as error:
        note(log, str(error))
        last_words(str(error))
        return CANNOT_START
    meter = measure(runs / f"{os.environ['GPU_JOB_ID']}.json") if job["gpus"] else None
    code = supervise(child, log)
    if meter:
        meter.kill()
    if code:
        explain(log_path, start)
    note(log, f"Exit code {code}.")
    return code


def launch(job: dict[str, Any], files: Path, log: BinaryIO) -> subprocess.Popen[bytes]:
    cwd, command = Path.home() / Path(job["cwd"]).expanduser(), job["command"]
    if job["notebook"]:
        notebook = cwd / Path(job["notebook"]).expanduser()
        cwd = cwd if job["cwd"] else notebook.parent
        if not notebook.is_file():
            raise CannotStart(f"There is no notebook {notebook}.")
        # Papermill fills parameters into these two paths, as `str.format` does.
        source, copy = (
            str(path).replace("{", "{{").replace("}", "}}") for path in (notebook, f"{files}.ipynb")
        )
        arguments = {"input_path": source, "output_path": copy, "parameters": job["parameters"]}
        # The image's Python, whatever environment the job has. It starts the notebook's own kernel.
        command = [sys.executable, "-c", f"import sys; del sys.path[0]{PAPERMILL}"]
        command.append(json.dumps(arguments))
    what = job["notebook"] or shlex.join(command)
    note(log, f"Job {os.environ['GPU_JOB_ID']}, attempt {os.environ['GPU_JOB_ATTEMPT']}: {what}")
    if not cwd.is_dir():
        raise CannotStart(f"There is no folder {cwd}. A job sees only what is on your volumes.")
    env = {"PYTHONUNBUFFERED": "1", **os.environ, **job["env"], "PWD": str(cwd)}
    # The caller's PATH may be from another image, so this image's own programs come after it.
    env["PATH"] = os.pathsep.join(dict.fromkeys(os.get_exec_path(env) + os.get_exec_path()))
    try:
        return subprocess.Popen(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Jupyter's images start with `tini -g`. Its signal to our whole group would end a shell
            # before we had seen what that had started.
            start_new_session=True,
        )
    except OSError as error:
        raise CannotStart(f"{command[0]} cannot be run: {error.strerror}.") from None


def measure(file: Path) -> subprocess.Popen[bytes]:
    """Have the GPUs' use written to a file, if the image has the package that can."""
    command = [sys.executable, "-m", "gpu_spawner_lab.job_use", str(file)]
    return subprocess.Popen(command, cwd="/", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def supervise(child: subprocess.Popen[bytes], log: BinaryIO) -> int:
    """Wait for the command, and return its exit status as a shell would."""
    told: set[int] = set()

    def pass_on(number: int, _: object) -> None:
        note(log, "It is being stopped, and has been sent SIGTERM.")
        told.update(descendants() | {child.pid})
        for pid in told:
            with suppress(OSError):
                os.kill(pid, number)

    signal.signal(signal.SIGTERM, pass_on)
    pid = status = 0
    while pid != child.pid:  # as a container's first process, this inherits the orphans too
        pid, status = os.wait()
    # A shell ends at once, but what it started may be saving a checkpoint.
    while told and not told.isdisjoint(parents()):
        time.sleep(0.1)
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def descendants() -> set[int]:
    """A process group would not do, since kernels and launchers leave theirs."""
    parent_of, found = parents(), {os.getpid()}
    while more := {pid for pid, parent in parent_of.items() if parent in found} - found:
        found |= more
    return found - {os.getpid()}


def parents() -> dict[int, int]:
    """Return the parent of each living process."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            state, parent, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                found[int(stat.parent.name)] = int(parent)
    return found


def explain(log_path: Path, start: int) -> None:
    """Pass on a well-known cause of failure, if the end of this run's output shows one."""
    with suppress(OSError), log_path.open("rb") as log:
        log.seek(max(start, log_path.stat().st_size - 8192))
        tail = log.read()
        for words in {words for sign, words in HINTS.items() if sign in tail}:
            last_words(words)


def note(log: BinaryIO, text: str) -> None:
    with suppress(OSError):  # a full disk must not change the exit code
        log.write(os.fsencode(f"[{time.strftime('%Y-%m-%d %H:%M:%S %Z')}] {text}\n"))


def last_words(text: str) -> None:
    """Print to the container's own log, whose end the kubelet copies to the pod's status."""
    print(LAST_WORDS + " ".join(text.split())[:300], file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
