"""What JupyterLab needs of the server's disk for jobs, and Jupyter's contents API cannot give.

The hub names a job's files by their path in the home, which need not be under the server's root
folder. A job needs the real path of its script. And a log may be far too large to read whole.
"""

from __future__ import annotations

import ast
import codecs
import json
import keyword
import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import to_os_path, url_path_join
from tornado import web
from tornado.ioloop import IOLoop

from gpu_spawner_lab import job_use
from gpu_spawner_lab.job_request import from_home

FOLDER = "gpu-jobs"
_TAIL = 64 * 1024
_LARGEST_IN_AN_EDITOR = 10 * 1024**2
_INTERPRETERS = {".py": "python3", ".sh": "bash", ".r": "Rscript", ".jl": "julia"}


class Refused(Exception):
    """The message is for the user."""


class JobFiles:
    """`root` is the server's root folder. A `document` is Jupyter's path of a file in it."""

    def __init__(self, root: Path, home: Path) -> None:
        self._root, self._home = root, home

    def parameters(self, document: str) -> dict[str, Any]:
        """Return the source of the notebook's cell that is tagged "parameters", if it has one."""
        try:
            cells = json.loads(self._real(document).read_bytes())["cells"]
            tagged = (one for one in cells if "parameters" in one["metadata"].get("tags", ()))
            return {"source": next(("".join(cell["source"]) for cell in tagged), None)}
        except (ValueError, KeyError, TypeError):
            raise Refused(f"{document} cannot be read as a notebook.") from None

    def request(self, document: str, typed: str, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the body of a request for a job that runs it, with what the user typed.

        The body is text, because JavaScript would turn 1.0 into 1, and round a long seed.
        """
        return {"body": json.dumps({**fields, **self._task(document, typed)})}

    def tail(self, path: str, offset: int) -> dict[str, Any]:
        """Return a log's text from this byte on, or only its end if that is too much.

        The answer's `offset` is where to go on, and `follows` is whether nothing was left out.
        """
        try:
            log = self._of_a_job(path).open("rb")
        except FileNotFoundError:
            return {"text": "", "offset": 0, "follows": not offset}
        with log:
            size = log.seek(0, 2)
            start = log.seek(max(offset if offset <= size else 0, size - _TAIL, 0))
            data = log.read(size - start)
        # A character that is only half written is left for next time.
        text, used = codecs.utf_8_decode(data, "replace", False)
        return {"text": text, "offset": start + used, "follows": start == offset}

    def use(self, ids: list[int]) -> dict[int, Any]:
        return {id_: job_use.read(self._home / FOLDER / ".runs" / f"{id_:d}.json") for id_ in ids}

    def document(self, path: str) -> dict[str, Any]:
        """Return Jupyter's path of a job's file. One outside the root folder is copied into it."""
        file, root = self._of_a_job(path), self._root.resolve()
        if not file.exists():
            raise Refused(f"There is no file ~/{path}. A job makes it once it has started.")
        if file.suffix != ".ipynb" and file.stat().st_size > _LARGEST_IN_AN_EDITOR:
            raise Refused(f"~/{path} is too large for the editor. Read it in a terminal.")
        if root in file.parents:
            return {"path": file.relative_to(root).as_posix()}
        copy = root / FOLDER / file.name
        # A copy that the user has changed since stays as it is.
        if not copy.exists() or copy.stat().st_mtime < file.stat().st_mtime:
            copy.parent.mkdir(exist_ok=True)
            shutil.copy2(file, copy)
        return {"path": f"{FOLDER}/{file.name}"}

    def _task(self, document: str, typed: str) -> dict[str, Any]:
        file = self._real(document)
        if file.suffix == ".ipynb":
            return {"notebook": from_home(file), "parameters": _parameters_in(typed)}
        if not (interpreter := _INTERPRETERS.get(file.suffix.lower())):
            raise Refused(f"{document} is neither a notebook nor a script.")
        try:
            arguments = shlex.split(typed)
        except ValueError as error:
            raise Refused(f"The arguments cannot be read. {error}.") from None
        command = [interpreter, f"./{file.name}", *arguments]
        return {"command": command, "cwd": from_home(file.parent), "name": file.stem[:100]}

    def _real(self, document: str) -> Path:
        file = Path(to_os_path(document, str(self._root)))  # type: ignore[arg-type]
        if self._root not in file.parents or not file.is_file():
            raise Refused(f"There is no file {document} on this server's disk.")
        return file

    def _of_a_job(self, path: str) -> Path:
        file = (self._home / path).resolve()
        if file.parent != (self._home / FOLDER).resolve() or (file.exists() and not file.is_file()):
            raise Refused(f"~/{path} is not a file in ~/{FOLDER}.")
        return file


def _parameters_in(typed: str) -> dict[str, Any]:
    """Read lines such as `lr = 0.01`. A value that is neither JSON nor a literal is text."""
    found = {}
    for line in filter(None, map(str.strip, typed.splitlines())):
        if line.startswith("#"):
            continue
        name, equals, value = map(str.strip, line.partition("="))
        if not (equals and value and name.isidentifier()) or keyword.iskeyword(name):
            raise Refused(f'The parameter "{line[:40]}" must be a line such as: lr = 0.01')
        found[name] = _value_of(value)
    return found


def _value_of(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse(text)
            return json.loads(json.dumps(value, allow_nan=False))
    return text


class JobFilesHandler(APIHandler):
    """Calls one method of `JobFiles`, with the arguments in the body."""

    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def post(self, name: str) -> None:
        files = JobFiles(Path(self.contents_manager.root_dir), Path.home())
        method: Callable[..., Any] = getattr(files, name)
        arguments = self.get_json_body() or {}
        try:
            # A home on the network can be slow, and must not hold up the kernels' messages.
            answer = await IOLoop.current().run_in_executor(None, lambda: method(**arguments))
        except (Refused, OSError, TypeError, ValueError) as error:
            self.set_status(400)
            answer = {"message": str(error)}
        await self.finish(json.dumps(answer))


def add_routes(app: Any) -> None:
    route = "gpu-spawner/jobs/(parameters|request|tail|use|document)"
    app.add_handlers(".*$", [(url_path_join(app.settings["base_url"], route), JobFilesHandler)])
