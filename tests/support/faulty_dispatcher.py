"""`gpu-spawner dispatcher`, with bugs that a test turns on and off through a file.

Run as a script, it takes that file's path and then the command's own arguments.
"""

import asyncio
import json
import re
import sys
import threading
import time
from pathlib import Path


class Faults:
    """The test's side. `limits` replace the constants of those names in the watchdog."""

    def __init__(self, directory):
        self._path = directory / "faults.json"
        self.launcher = [sys.executable, "-P", __file__, str(self._path)]
        self.set()

    def set(self, where="", what="", times=None, **limits):
        fault = {"where": where, "what": what, "times": times, "limits": limits}
        draft = self._path.with_suffix(".draft")
        draft.write_text(json.dumps(fault))
        draft.replace(self._path)


def _spin():
    while True:
        pass


def _cancelled():
    raise asyncio.CancelledError


_BUGS = {
    "stop-iteration": lambda: next(iter(())),
    "cancelled": _cancelled,
    "error": lambda: 1 / 0,
    "spin": _spin,
    "block": lambda: threading.Event().wait(),
    "hold-the-gil": lambda: re.match(r"(a+)+$", "a" * 99 + "b"),
}


def _launch(path, arguments):
    from gpu_spawner.cli import main
    from gpu_spawner.dispatch import watchdog
    from gpu_spawner.dispatch.dispatcher import Dispatcher
    from gpu_spawner.formats import dispatcher_state

    tripped = []

    def until_the_file_changes():
        fault = read()
        while read() == fault:
            time.sleep(0.02)

    _BUGS["slow"] = until_the_file_changes

    def read():
        fault = json.loads(path.read_text())
        for name, value in fault["limits"].items():
            assert hasattr(watchdog, name), name
            setattr(watchdog, name, value)
        return fault

    def bug_at(where):
        fault = read()
        if fault["where"] != where or tripped.count(fault) == fault["times"]:
            return None
        tripped.append(fault)
        return fault["what"]

    def plant(owner, name, where, applies=lambda *_: True):
        real = getattr(owner, name)

        def faulty(*args):
            if applies(*args) and (bug := bug_at(where)):
                _BUGS[bug]()
            return real(*args)

        setattr(owner, name, faulty)

    async def faulty_pass(*args, real=Dispatcher._pass):
        if (bug := bug_at("pass")) == "block":
            await asyncio.Event().wait()
        elif bug:
            _BUGS[bug]()
        return await real(*args)

    def follow_limits():
        while read():
            time.sleep(0.1)

    Dispatcher._pass = faulty_pass
    plant(Dispatcher, "_decide", "decide")
    plant(Dispatcher, "_next", "workload", lambda _, wrapper, *__: wrapper.meta.name == "cursed")
    plant(dispatcher_state, "line_manifest", "publish")
    read()
    threading.Thread(target=follow_limits, daemon=True).start()
    main(arguments, prog_name="gpu-spawner")


if __name__ == "__main__":
    _launch(Path(sys.argv[1]), sys.argv[2:])
