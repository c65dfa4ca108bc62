"""`make bench`: run these benchmarks, or by default all of them, one after another."""

import argparse
import subprocess
import sys

_NAMES = (
    "dispatch",
    "capacity",
    "hub",
    "jobs",
    "decision",
    "long_line",
    "quiet",
    "outage",
    "webhook",
    "files",
    "replay",
    "recorder",
    "usage",
    "fair_share",
    "placement",
    "spare",
)

parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(_NAMES))
names = parser.parse_args().names or _NAMES
if unknown := set(names) - set(_NAMES):
    parser.error(f"there is no benchmark {min(unknown)}. Choose from: {', '.join(_NAMES)}")
for name in names:
    # Each has a process of its own, so that none inherits another's heap.
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
