"""Reading the body of a request for jobs."""

import keyword
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import msgspec

from gpu_spawner.core.messages.phrases import IN_A_LINE
from gpu_spawner.core.model.job import MOST_JOBS
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.errors import Refusal

# Linux limits one variable to 128 KiB, and the runner gets all of this in one.
_LARGEST = 100_000
_LONGEST_NAME = 100
_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9})(?:\s*:\s*([1-9][0-9]{0,8}))?)?")
_SCRIPT = re.compile(r"([\w.-]+)\.(?:py|sh|ipynb|R|jl)\b")
_RESERVED = ("GPU_JOB_", "JUPYTERHUB_")
_EXAMPLES = {
    "command": 'a list of words, such as ["python", "train.py"]',
    "notebook": 'a path, such as "train.ipynb"',
    "parameters": 'an object, such as {"lr": 0.01}',
    "name": f"one line of at most {_LONGEST_NAME} characters",
    "cwd": "the path of a folder",
    "env": 'an object of texts, such as {"SEED": "1"}',
    "array": 'text such as "1-20", "1,4,9", "0-90:10" or "1-20%4"',
    "spare": "true or false",
    "requeue": "true or false",
    "after": "a list of job ids, such as [7, 8]",
}


class _Fields(msgspec.Struct, frozen=True):
    command: tuple[str, ...] = ()
    notebook: str = ""
    parameters: dict[str, Any] = {}
    name: str = ""
    cwd: str = ""
    env: dict[str, str] = {}
    array: str | None = None
    spare: bool = False
    requeue: bool = False
    after: tuple[int, ...] = ()


FIELDS = _Fields.__struct_fields__


@dataclass(frozen=True, slots=True)
class JobRequest:
    name: str
    task: Json  # what the runner is to do
    options: Json  # the spawn options
    indexes: list[int] | list[None]
    at_once: int
    spare: bool
    requeue: bool
    after: tuple[int, ...]


def parse(body: bytes) -> JobRequest:
    """Raises `Refusal`, with the field and the fix. A field that is null counts as left out."""
    try:
        given = msgspec.json.decode(body, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(
            f'The body must be a JSON object, such as {{"command": ["ls"]}}: {error}.'
        ) from None
    given = {name: value for name, value in given.items() if value is not None}
    fields = _typed({name: given.pop(name) for name in FIELDS if name in given})
    if bool(fields.command) == bool(fields.notebook):
        raise Refusal(f'Give either "command", {_EXAMPLES["command"]}, or else "notebook".')
    _check_texts(fields)
    _check_names(fields)
    task = {
        key: getattr(fields, key) for key in ("command", "notebook", "parameters", "cwd", "env")
    }
    if len(msgspec.json.encode(task)) > _LARGEST:
        raise Refusal(
            f'The fields "command", "parameters" and "env" may have {_LARGEST:,} bytes in all. '
            "Put the rest in a file."
        )
    indexes, at_once = ([None], 0) if fields.array is None else _array(fields.array)
    name, after = fields.name.strip() or _default_name(fields), tuple(dict.fromkeys(fields.after))
    return JobRequest(name, task, given, indexes, at_once, fields.spare, fields.requeue, after)


def _typed(given: Json) -> _Fields:
    for name, value in given.items():
        try:
            msgspec.convert({name: value}, _Fields, strict=False)
        except msgspec.ValidationError:
            raise _wrong(name) from None
    return msgspec.convert(given, _Fields, strict=False)


def _wrong(name: str) -> Refusal:
    return Refusal(f'The field "{name}" must be {_EXAMPLES[name]}.')


def _check_texts(fields: _Fields) -> None:
    texts = {
        "command": fields.command,
        "notebook": [fields.notebook],
        "cwd": [fields.cwd],
        "env": [*fields.env, *fields.env.values()],
    }
    for name, values in texts.items():
        if any("\0" in value for value in values):
            raise Refusal(f'The field "{name}" has a NUL character, which no program can be given.')
    if fields.command and not fields.command[0]:
        raise _wrong("command")
    if fields.notebook and not fields.notebook.endswith(".ipynb"):
        raise _wrong("notebook")
    if len(fields.name) > _LONGEST_NAME or IN_A_LINE.search(fields.name):
        raise _wrong("name")


def _check_names(fields: _Fields) -> None:
    if fields.parameters and not fields.notebook:
        raise Refusal('The field "parameters" is for a notebook. Put arguments in "command".')
    # Papermill writes each name into a cell as code.
    for name in fields.parameters:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise Refusal(
                f'The field "parameters" has {name[:40]!r}, which cannot name a variable. '
                "Use a name such as learning_rate."
            )
    for name in fields.env:
        if not name or "=" in name or name.startswith(_RESERVED):
            raise Refusal(f'The field "env" cannot set {name[:40]!r}. Leave that one out.')


def _default_name(fields: _Fields) -> str:
    """Return the notebook's or the script's name, or else the program's."""
    if fields.notebook:
        name = PurePosixPath(fields.notebook).stem
    else:
        script = _SCRIPT.search(" ".join(fields.command)[:500])
        name = script[1] if script else PurePosixPath(fields.command[0]).name
    return IN_A_LINE.sub(" ", name)[:_LONGEST_NAME] or "job"


def _array(text: str) -> tuple[list[int], int]:
    """Return the indexes, and how many may run at once. The notation is Slurm's."""
    listed, percent, at_once = map(str.strip, text.partition("%"))
    if percent and not re.fullmatch(r"[1-9][0-9]{0,8}", at_once):
        raise _wrong("array")
    try:
        return numbers_in(listed), int(at_once or 0)
    except ValueError:
        raise _wrong("array") from None


def numbers_in(text: str) -> list[int]:
    """Return the numbers in text such as "1-3,7". Raises ValueError for any other text."""
    found: list[int] = []
    for part in text.split(","):
        if not (match := _RANGE.fullmatch(part.strip())):
            raise ValueError(part)
        numbers = range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if not numbers:
            raise ValueError(part)
        if len(found) + len(numbers) > MOST_JOBS:
            raise Refusal(f'"{text[:40]}" is more than {MOST_JOBS:,} jobs. Use a smaller range.')
        found += numbers
    return list(dict.fromkeys(found))
