"""Failures that the person running the demo can act on, and the checks of their machine.

Unlike the demo's other modules, this one can be imported without the demo's extra.
"""

import platform
from importlib.util import find_spec

_EXTRA_MODULES = ("cryptography", "jupyterlab", "kubernetes", "platformdirs", "psutil", "rattler")


class DemoError(Exception):
    """The demo cannot run. The message is one line that says why and what to do."""


class BadInputError(DemoError):
    """The demo cannot run with the options it was given."""


def require_linux() -> None:
    if (system := platform.system()) != "Linux":
        raise DemoError(f"The demo needs Linux, but this is {system}. Run it in a Linux VM.")


def require_extra() -> None:
    if missing := [module for module in _EXTRA_MODULES if not find_spec(module)]:
        raise DemoError(
            f"The demo needs {', '.join(missing)}. In the source tree, run: pip install '.[demo]'"
        )
