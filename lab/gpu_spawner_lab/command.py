"""The `gpu` command. It imports only the standard library, so that it starts at once."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import sys
import time
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpu_spawner_lab import job_logs, job_request, layout
from gpu_spawner_lab.hub import Failure, Hub, Unavailable
from gpu_spawner_lab.layout import Json, has_ended, tell

# `wait` passes on a job's status, so its own failure has one that programs seldom use.
_CANNOT_WAIT = 125
_MOST_IDS = 10_000
# A site's hooks may be slow, and so may a server's stop.
_LONG_TIMEOUT = 120
_TIME_TO_OBJECT = 10
_SERVER_KEYS = (
    "state",
    "message",
    "gpus",
    "use",
    "ends_at",
    "warning",
    "place",
    "notices",
    "budgets",
)
JOBS_ARE_OFF = "Background jobs are turned off here. Ask your hub's admin to set max_jobs_per_user."
_RESTARTS = (
    "Your server is restarting without its GPUs. That ends its kernels and terminals. Your files "
    "and your jobs stay, and a tab that is open can save its edits once the server is back."
)
_REPEATED: Json = {"action": "append", "default": []}
_FLAGS = {"gpu": "gpus", "gpu_model": "model", "gpu_memory": "gpu-memory", "duration": "time"}
_FIELD = re.compile(rf'(?:option|field) "({"|".join(_FLAGS)}|team|profile|name|array|after|env)"')


def main() -> int:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    args = parse(sys.argv[1:])
    try:
        code = args.carry_out(Hub(os.environ), args)
        sys.stdout.flush()
        return int(code or 0)
    except Failure as failure:
        tell(f"gpu: {_FIELD.sub(_as_a_flag, str(failure))}")
        return _CANNOT_WAIT if args.carry_out is wait else 1
    except KeyboardInterrupt:
        if args.carry_out in (wait, logs):
            tell("Jobs go on without this. To end one: gpu cancel ID")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `gpu logs | head`. Python would flush once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _as_a_flag(field: re.Match[str]) -> str:
    """The hub's refusals name the fields of its request."""
    return f"option --{_FLAGS.get(field[1], field[1])}"


# The subcommands


def run(hub: Hub, args: Namespace) -> None:
    """Run a command, a script or a notebook in the background."""
    body = job_request.body_of(args, os.environ)
    try:
        made = hub.jobs("POST", body, _LONG_TIMEOUT, server=hub.server_name)
    except Unavailable as trouble:
        unsure = "See gpu jobs before you try again, in case the job was taken."
        raise Failure(
            f"{trouble} {'Nothing was queued.' if trouble.harmless else unsure}"
        ) from None
    _show(args, made, layout.submitted(made, time.time()))
    if args.gpus is None and not made[0]["gpus"]:
        tell("It has no GPU. If it needs one, cancel it, and use --gpus or --profile.")


def jobs(hub: Hub, args: Namespace) -> None:
    """List your jobs, and say why any waits."""
    found = _existing(hub, args.ids) if args.ids else hub.jobs("GET")
    if not found:
        is_on = hub.server("GET", "server")["runs_jobs"]
        lines = ["You have no jobs. Start one with gpu run." if is_on else JOBS_ARE_OFF]
    elif args.ids or args.all:
        lines = layout.table(([job] for job in found), time.time())
    else:
        lines = layout.overview(found, time.time())
    _show(args, found, lines)


def logs(hub: Hub, args: Namespace) -> None:
    """Print a job's output, by default the latest job's."""
    opened, going_on = job_logs.find(hub, args.ids, args.tail, args.follow)
    if args.output == "json":
        job_logs.until_ended(hub, going_on)
        texts = (b"".join(log.read()).decode(errors="replace") for log in opened)
        _show(args, [{"id": o.id, "log": o.path, "text": text} for o, text in zip(opened, texts)])
    elif ended := job_logs.Printer(opened).follow(hub, going_on):
        tell(layout.summary(ended, time.time()))


def wait(hub: Hub, args: Namespace) -> int:
    """Wait for jobs to end, and exit as they did. By default: your latest, and all that go on."""
    ids = args.ids or awaited(job_logs.patiently(lambda: hub.jobs("GET")))
    ended, now = job_logs.until_ended(hub, ids), time.time()
    lines = layout.overview(ended, now) if ended[1:] else [layout.summary(ended, now)]
    _show(args, ended, lines)
    return exit_status(ended)


def awaited(jobs: Sequence[Json]) -> list[int]:
    """A job may fail before `gpu wait` has even started, and that must not read as success."""
    open_ = [job for job in jobs if not has_ended(job)] + list(jobs[-1:])
    submissions = {job["array"] or job["id"] for job in open_}
    return [job["id"] for job in jobs if (job["array"] or job["id"]) in submissions]


def exit_status(ended: Iterable[Json]) -> int:
    """Return that of the first job that did not succeed, which is never 0."""
    return next((job["exit_code"] or 1 for job in ended if job["state"] != "succeeded"), 0)


def cancel(hub: Hub, args: Namespace) -> None:
    """Cancel jobs that wait or run."""
    if bool(args.ids) == args.all:
        raise Failure("Say which jobs to cancel: either their ids, such as 7 or 1-20, or --all.")
    query = {"all": "true"} if args.all else {"ids": layout.ranges(args.ids)}
    cancelled = hub.jobs("DELETE", None, _LONG_TIMEOUT, **query)
    ids = [job["id"] for job in cancelled]
    lines = [f"Cancelled {layout.named(ids)}."] if ids else []
    if others := sorted(set(args.ids) - set(ids)):
        ended = [job["id"] for job in _existing(hub, others, may_be_none=bool(ids))]
        lines += [f"{layout.named(ended).capitalize()} had ended already."] if ended else []
    _show(args, cancelled, lines or [layout.NO_JOBS])


def status(hub: Hub, args: Namespace) -> None:
    """Say what your server and your jobs hold, and why they wait."""
    server = hub.server("GET", "server")
    try:
        going_on = [job for job in hub.jobs("GET") if not has_ended(job)]
    except Unavailable as trouble:
        _show(args, None, layout.status({**server, "runs_jobs": False}, [], server["now"]))
        raise Failure(f"Your jobs cannot be listed. {trouble}") from None
    found = {"server": {key: server[key] for key in _SERVER_KEYS}, "jobs": going_on}
    _show(args, found, layout.status(server, going_on, server["now"]))


def extend(hub: Hub, args: Namespace) -> None:
    """Ask for more time for your server."""
    message = hub.server("POST", "extend", timeout=_LONG_TIMEOUT)["message"]
    _show(args, {"message": message}, [layout.safe(message)])


def release(hub: Hub, args: Namespace) -> None:
    """Give your server's GPUs back. It restarts without them, which ends all that runs in it."""
    # A script that ends with this must work as a job too, and on a server with no GPU.
    if "GPU_JOB_ID" in os.environ:
        restarts, message = False, "This is a job, whose GPUs are given back when it exits."
    elif not job_logs.patiently(lambda: hub.server("GET", "server"))["gpus"]:
        restarts, message = False, "Your server has no GPU to give back."
    else:
        restarts, message = True, _RESTARTS
    # This process ends with the server, so it cannot say anything afterwards.
    _show(args, {"restarts": restarts, "message": message}, [message])
    if restarts:
        # A question would hold the GPU all night, after `python train.py; gpu release`.
        if sys.stderr.isatty() and not args.now:
            tell(f"To keep it as it is, press Ctrl-C within {_TIME_TO_OBJECT} seconds.")
            time.sleep(_TIME_TO_OBJECT)
        job_logs.patiently(lambda: hub.server("POST", "give-back", timeout=_LONG_TIMEOUT))


def _existing(hub: Hub, ids: Sequence[int], may_be_none: bool = False) -> list[Json]:
    """Return those of these jobs that the hub knows, and name the others."""
    found: list[Json] = hub.jobs("GET", ids=layout.ranges(ids))
    if missing := sorted(set(ids) - {job["id"] for job in found}):
        if not (found or may_be_none):
            raise Failure(layout.no_such(missing))
        tell(layout.no_such(missing))
    return found


def _show(args: Namespace, data: Any, lines: Iterable[str] = ()) -> None:
    if args.output == "json":
        lines = [] if data is None else [json.dumps(data, indent=2)]
    elif args.output == "id":
        lines = [layout.ranges(job["id"] for job in data)]
    sys.stdout.writelines(f"{line}\n" for line in lines)
    sys.stdout.flush()


# The arguments


def parse(words: Sequence[str]) -> Namespace:
    parser = ArgumentParser(prog="gpu", description="Background jobs, and your server's GPUs.")
    subcommands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(carry_out: Callable[[Hub, Namespace], object], *formats: str) -> ArgumentParser:
        name, help_ = carry_out.__name__, carry_out.__doc__
        one = subcommands.add_parser(name, help=help_, description=help_, allow_abbrev=False)
        one.add_argument("-o", "--output", choices=["table", "json", *formats], default="table")
        one.set_defaults(carry_out=carry_out)
        if carry_out in (jobs, logs, wait, cancel):
            one.add_argument("ids", nargs="*", type=_ids, metavar="ID", help="such as 7 or 1-20,25")
        return one

    of_run = _describe_run(add(run, "id"))
    add(jobs).add_argument("-a", "--all", action="store_true", help="give every job a row")
    of_logs = add(logs)
    of_logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    of_logs.add_argument("-n", "--tail", type=_count, metavar="N", help="only the last N lines")
    add(wait)
    add(cancel).add_argument("--all", action="store_true", help="all that wait or run")
    add(status)
    add(extend)
    add(release).add_argument("--now", action="store_true", help="leave no time for Ctrl-C")
    if list(words[:1]) == ["run"]:
        return _parse_run(of_run, list(words[1:]))
    args = parser.parse_args(words or ["--help"])
    args.ids = sorted({id_ for ids in getattr(args, "ids", ()) for id_ in ids})
    if len(args.ids) > _MOST_IDS:
        parser.error(f"that is more than {_MOST_IDS:,} jobs")
    return args


def _describe_run(parser: ArgumentParser) -> ArgumentParser:
    parser.usage = "gpu run [OPTIONS] [--] COMMAND...\n       gpu run [OPTIONS] NOTEBOOK [OPTIONS]"
    parser.epilog = "For example: gpu run --gpus 1 --time 6h -- python train.py"
    add = parser.add_argument
    add("command", nargs=REMAINDER, help="it runs in the present folder and environment")
    add("-g", "--gpus", type=_count, metavar="N", help="1, unless the profile has its own")
    add("--model", action="append", help="a GPU model; repeat it to accept several")
    add("--gpu-memory", type=_gigabytes, metavar="GB", help="the least that each GPU must have")
    add("-t", "--time", type=_length, help="its time limit, such as 90m, 6h or 1-12:00:00")
    add("--team", help="whose quota it uses")
    add("--profile", help="a profile of the spawn page, if not your server's")
    add("--option", **_REPEATED, type=_pair, metavar="NAME=VALUE", help="an option of the profile")
    add("--name", help="by default that of its script")
    add("--array", help="a job for each GPU_JOB_INDEX: 1-20, or 1-20%%4 for 4 at a time")
    add("--spare", action="store_true", help="use idle GPUs, and give way to anybody else")
    add("--requeue", action="store_true", help="run again after the time limit")
    add("--after", action="extend", type=_ids, metavar="ID", help="start once these have succeeded")
    add("-e", "--env", **_REPEATED, metavar="NAME[=VALUE]", help="set a variable")
    add("--clean-env", action="store_true", help="pass on no variable but those of --env")
    pair = {**_REPEATED, "nargs": 2, "type": _unmarked, "metavar": ("NAME", "VALUE")}
    add("-p", "--parameter", **pair, help="for a notebook: a number, True, False, None or text")
    add("-r", "--text-parameter", **pair, help="the same, but always text")
    return parser


def _parse_run(parser: ArgumentParser, words: list[str]) -> Namespace:
    """Options end where a command begins, but they may follow a notebook."""
    at = words.index("--") if "--" in words else len(words)
    # argparse would take a value such as -1e-3 for an option. No argument can hold a NUL.
    ours = [
        f"\0{word}" if before in ("-p", "-r", "--parameter", "--text-parameter") else word
        for before, word in zip(["", "", *words], words[:at])
    ]
    args = parser.parse_args(ours)
    command = [*map(_unmarked, args.command), *words[at if args.command else at + 1 :]]
    if not (command and command[0]):
        parser.error("say what to run, as in: gpu run -- python train.py")
    if args.command and at < len(words) and not _may_be_run(command[0]):
        parser.error(
            f"{command[0]!r} is no program, and comes before --. Join several ids with commas, "
            "and repeat any other option for each of its values"
        )
    notebook = command[0] if command[0].endswith(".ipynb") else None
    if notebook and not args.command:
        return _parse_run(parser, words[:at] + command)
    if notebook and command[1:]:
        args = parser.parse_args(ours[: len(ours) - len(args.command)] + args.command[1:])
        if args.command or at < len(words):
            parser.error("a notebook takes no arguments. Give it parameters with -p NAME VALUE")
    args.command, args.notebook = command, notebook
    return args


def _may_be_run(word: str) -> bool:
    return bool(shutil.which(word) or re.search(r"/|\.[A-Za-z]+$", word))


def _unmarked(word: str) -> str:
    return word.lstrip("\0")


def _ids(text: str) -> list[int]:
    found: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not (span and (ids := range(int(span[1]), int(span[2] or span[1]) + 1))):
            raise ArgumentTypeError(f"{text!r} names no jobs. Write such as 7 or 1-20,25")
        if len(found) + len(ids) > _MOST_IDS:
            raise ArgumentTypeError(f"{text!r} is more than {_MOST_IDS:,} jobs")
        found += ids
    return found


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number, such as 2")
    return int(text)


def _gigabytes(text: str) -> int:
    if not (size := re.fullmatch(r"([0-9]{1,9}) ?(Gi?B?)?", text, re.IGNORECASE)):
        raise ArgumentTypeError(f"{text!r} is not a whole number of GB, such as 40")
    return int(size[1])


def _length(text: str) -> str:
    """The hub reads it. It would take a bare number for seconds, where sbatch means minutes."""
    if re.fullmatch(r"[0-9.]+", text):
        raise ArgumentTypeError(f"{text} needs a unit. Write {text}h, {text}m or {text}s")
    return text


def _pair(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not (name and has_value):
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as image=pytorch")
    return name, value


if __name__ == "__main__":
    sys.exit(main())
