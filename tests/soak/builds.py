"""Running a hub or a dispatcher from one copy of the code, and proving which copy it ran."""

import os
from dataclasses import dataclass
from pathlib import Path

from tests.support import release

# Python imports this at start-up. It notes where each of our modules is loaded from.
_SITECUSTOMIZE = """
import os
import sys


def note(event, arguments):
    if event == "exec":
        root, ours, module = getattr(arguments[0], "co_filename", "").rpartition("/gpu_spawner/")
        # The tether is the test's own parent process for the hub, and is always today's.
        if ours and module != "demo/tether.py":
            program = "dispatcher" if "dispatcher" in sys.orig_argv else "hub"
            with open(os.path.join(os.path.dirname(__file__), program), "a") as notes:
                print(os.path.realpath(root), file=notes)


sys.addaudithook(note)
"""


@dataclass(frozen=True)
class Build:
    root: Path  # holds the package and its drop-in config
    notes: Path  # an empty directory

    def __post_init__(self):
        (self.notes / "sitecustomize.py").write_text(_SITECUSTOMIZE)

    @property
    def env(self):
        path = os.pathsep.join(map(str, (self.root, self.notes)))
        return release.environment(self.root) | {"PYTHONPATH": path}

    @property
    def drop_ins(self):
        return self.root / "jupyterhub_config.d"

    def ran(self, program):
        """Whether a "hub" or "dispatcher" with our `env` has loaded this copy, and no other."""
        notes = self.notes / program
        return notes.exists() and set(notes.read_text().splitlines()) == {str(self.root.resolve())}
