"""Runs a command with the demo's programs first on its PATH. The Makefile gets Node.js this way."""

import logging
import os
import sys

from gpu_spawner.demo import binaries
from gpu_spawner.demo.errors import DemoError

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    try:
        programs = binaries.install()
    except DemoError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        # After a failed download, rattler's threads would abort an ordinary shutdown.
        os._exit(1)
    os.environ["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
    os.execvp(sys.argv[1], sys.argv[1:])
