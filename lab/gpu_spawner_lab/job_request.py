"""From the arguments of `gpu run` to the hub's request: what to run, where, and in what setting."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
import shutil
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpu_spawner_lab.hub import TOKEN, Failure
from gpu_spawner_lab.layout import Json, tell

# The server extension sets this, and terminals and kernels inherit it.
SERVER_PID = "GPU_SPAWNER_SERVER_PID"

_INTERPRETERS = {".py": "python", ".sh": "bash", ".R": "Rscript", ".jl": "julia"}
_RUNS_A_SCRIPT = re.compile(r"i?python[\d.]*|(ba|z)?sh|Rscript|julia|torchrun|accelerate|deepspeed")
_NO_SCRIPT_FOLLOWS = re.compile(r"-[A-Za-z]*[cm].*|-[eE]|--(module|eval|no.python)")
# These describe the server or the terminal. The job's pod has its own, or must have none.
_NOT_PASSED_ON = re.compile(
    r"""
    (JUPYTERHUB|JPY|JUPYTER_(SERVER|IMAGE|RUNTIME)|GPU_JOB|GPU_SPAWNER|KUBERNETES)(_.*)?
    | (MEM|CPU)_(LIMIT|GUARANTEE) | HOSTNAME | HOME | (MY_|K8S_)?(POD|NODE|HOST)_(NAME|IP|UID)
    | .*_VISIBLE_DEVICES | (NVIDIA|CUDA_MPS|PCIDEVICE)_.* | GPU_DEVICE_ORDINAL | ZE_AFFINITY_MASK
    | _ | PWD | OLDPWD | SHLVL | PS1 | (COLOR)?TERM(_.*|CAP)? | COLUMNS | LINES | LS_COLORS
    | (GIT_)?PAGER | CLICOLOR(_FORCE)? | FORCE_COLOR | DISPLAY | XDG_RUNTIME_DIR | STY | WINDOW
    | (TMUX|SSH|VSCODE|PYDEVD)(_.*)?
    """,
    re.VERBOSE,
)
_SERVICE_LINK = re.compile(r"(.+?)_(?:SERVICE_(?:HOST|PORT).*|PORT(?:_\d+_(?:TCP|UDP|SCTP).*)?)")


def body_of(args: Namespace, environ: Mapping[str, str]) -> Json:
    """Return the body of the POST. Raises `Failure` for a job that provably could not start."""
    # Only the hub knows whether another profile, or one of its options, means another image.
    other_image = bool(args.profile or args.option)
    try:
        cwd = Path.cwd()
    except FileNotFoundError:
        raise Failure("The present folder has been deleted. Change to another.") from None
    env = {} if args.clean_env else exported(environ, other_image)
    env.update(_asked_for(args.env, environ))
    files = _Files(env.get("PATH", environ.get("PATH")), other_image, bool(args.after))
    body: Json = {
        "cwd": from_home(cwd),
        "env": env,
        "name": args.name,
        "array": args.array,
        "spare": args.spare or None,
        "requeue": args.requeue or None,
        "after": args.after,
        "gpu": args.gpus,
        "gpu_model": args.model,
        "gpu_memory": args.gpu_memory,
        "duration": args.time,
        "team": args.team,
        "profile": args.profile,
    }
    parameters = {name: typed(name, text) for name, text in args.parameter}
    parameters.update(args.text_parameter)
    if args.notebook:
        body.update(notebook=files.notebook(args.notebook, parameters), parameters=parameters)
    elif parameters:
        raise Failure("-p and -r are for a notebook. Put a command's arguments after the command.")
    else:
        body["command"] = files.command(args.command)
    if not _is_text(json.dumps([body, args.option], ensure_ascii=False)):
        raise Failure("An argument, or the present folder's name, is not UTF-8 text. Change it.")
    if _has_token(json.dumps([body, args.option]), environ):
        raise Failure("An argument has your server's token, which no job gets. Leave it out.")
    with suppress(OSError):
        if cwd.stat().st_dev == Path("/").stat().st_dev != Path.home().stat().st_dev:
            tell(f"{cwd} is on none of your volumes, so the job will not see what you put there.")
    return {**dict(args.option), **{key: one for key, one in body.items() if one is not None}}


def typed(name: str, text: str) -> object:
    """Return a parameter's value as papermill's `-p` reads it."""
    constants = {"True": True, "False": False, "None": None}
    with suppress(ValueError):
        return constants[text] if text in constants else int(text)
    try:
        number = float(text)
    except ValueError:
        return text
    if not math.isfinite(number):
        raise Failure(f"The number {text} cannot be sent. Pass it as text: -r {name} {text}")
    return number


def exported(environ: Mapping[str, str], other_image: bool) -> dict[str, str]:
    """Return the caller's variables that are to be the job's too.

    Another image and profile bring settings of their own, so those get only what the user has
    changed since the server started. The job's own PATH always follows the one that is sent.
    """
    at_start = _at_server_start(environ) if other_image else {}
    env = {}
    for name, value in environ.items():
        link = _SERVICE_LINK.fullmatch(name)
        if not (
            _NOT_PASSED_ON.fullmatch(name)
            or (link and f"{link[1]}_SERVICE_HOST" in environ)
            or _has_token(f"{name}={value}", environ)
            or at_start.get(name) == value
            or (name == "MPLBACKEND" and "inline" in value)  # a kernel's, which draws in its cell
        ):
            if _is_text(name + value):
                env[name] = value
            else:
                tell(f"The variable {name} is left out, because it is not UTF-8 text.")
    if "PATH" in env and "PATH" in at_start:
        images = at_start["PATH"].split(os.pathsep)
        if added := [one for one in env.pop("PATH").split(os.pathsep) if one not in images]:
            env["PATH"] = os.pathsep.join(added)
    return env


def _at_server_start(environ: Mapping[str, str]) -> dict[str, str]:
    try:
        variables = Path(f"/proc/{int(environ[SERVER_PID])}/environ").read_bytes().split(b"\0")
    except (KeyError, ValueError, OSError):
        return {}
    return dict(os.fsdecode(one).split("=", 1) for one in variables if b"=" in one)


def _asked_for(settings: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    env = {}
    for name, has_value, value in (one.partition("=") for one in settings):
        if not has_value and name not in environ:
            raise Failure(f"--env {name}: that variable is not set. Write --env {name}=VALUE.")
        env[name] = value if has_value else environ[name]
        if _has_token(env[name], environ):
            raise Failure(f"--env {name} has your server's token, which no job gets. Leave it out.")
    return env


def _has_token(text: str, environ: Mapping[str, str]) -> bool:
    return any(token in text for token in map(environ.get, (TOKEN, "JPY_API_TOKEN")) if token)


def _is_text(text: str) -> bool:
    """Python reads bytes that are not UTF-8 as surrogates, which JSON cannot carry."""
    return not re.search("[\ud800-\udfff]", text)


def from_home(path: Path) -> str:
    """Return a path as the job is to be given it. Another image may have the home elsewhere."""
    try:
        relative = str(path.relative_to(Path.home().resolve()))
    except ValueError:
        return str(path)
    return f"./{relative}" if relative.startswith("~") else relative


class _Files:
    """Looks for what a job is to run, as far as the server can see what the job will see."""

    def __init__(self, search_path: str | None, other_image: bool, runs_later: bool) -> None:
        self._path, self._other_image, self._runs_later = search_path, other_image, runs_later

    def notebook(self, name: str, parameters: Json) -> str:
        if not self._exists("notebook", name):
            return name
        try:
            cells = json.loads(Path(name).read_bytes())["cells"]
            tags = {tag for cell in cells for tag in cell.get("metadata", {}).get("tags", ())}
        except OSError as error:
            raise Failure(f"{name} cannot be read: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure(f"{name} is not a notebook. Open it in Jupyter, and save it.") from None
        if parameters and "parameters" not in tags:
            tell(
                f'{name} has no cell with the tag "parameters", so yours go above its first '
                "cell, and any cell that sets them again wins. Tag the cell that has the defaults."
            )
        if not Path(name).parent.samefile("."):
            tell(f"{name} will run in the present folder. If it needs its own, change to that.")
        return name

    def command(self, words: Sequence[str]) -> list[str]:
        """Return the command, with an interpreter in front of a script that names none."""
        program, *arguments = words
        interpreter = _INTERPRETERS.get(Path(program).suffix)
        if "/" not in program and self._finds(program):
            pass
        elif not _is_there(program) and re.search(r"^\w+=|\s", program):
            whole = shlex.quote(" ".join(words))
            raise Failure(f"There is no program {program!r}. For a shell's line: sh -c {whole}")
        elif interpreter and not _runs_itself(program):
            if interpreter == "python" and not (self._other_image or self._finds("python")):
                interpreter = "python3"
            return self.command([interpreter, *words])
        elif "/" in program or _is_there(program):
            program = program if "/" in program else f"./{program}"
            if self._exists("program", program) and not self._finds(program):
                self._missing(f"{program} is not executable. Name its interpreter, or chmod +x it.")
        elif not self._other_image:
            self._missing(f"There is no program {program}. Activate its environment first.")
        if script := _script_in(program, arguments):
            self._exists("script", script)
        return [program, *arguments]

    def _finds(self, program: str) -> bool:
        return bool(shutil.which(program, path=self._path))

    def _exists(self, what: str, name: str) -> bool:
        if _is_there(name):
            return True
        if not (self._other_image and Path(from_home(Path.cwd() / name)).is_absolute()):
            self._missing(f"There is no {what} {Path.cwd() / name}. Check its name and folder.")
        return False

    def _missing(self, message: str) -> None:
        """A job that this one is to follow may yet make the file."""
        if not self._runs_later:
            raise Failure(message)
        tell(message)


def _is_there(name: str) -> bool:
    return os.access(name, os.F_OK)


def _runs_itself(script: str) -> bool:
    with suppress(OSError), Path(script).open("rb") as file:
        return file.read(2) == b"#!" and os.access(script, os.X_OK)
    return False


def _script_in(program: str, arguments: Sequence[str]) -> str | None:
    """Return the file that a well-known interpreter or launcher is sure to need."""
    for word in arguments if _RUNS_A_SCRIPT.fullmatch(Path(program).name) else ():
        if _NO_SCRIPT_FOLLOWS.fullmatch(word):
            break
        if not word.startswith("-") and (Path(word).suffix in _INTERPRETERS or _is_there(word)):
            return word
    return None
