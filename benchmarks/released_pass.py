"""Times the first release's pass, which started from nothing after every change.

`decision` runs this with that release on PYTHONPATH. Each line of input asks for one measurement.
"""

import sys
import time
from dataclasses import replace
from importlib import import_module

from benchmarks import busy_cluster
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.snapshot import build_snapshot

if __name__ == "__main__":
    walk = import_module("gpu_spawner.core.line").walk
    documents = (Document("", one) for one in busy_cluster.objects(int(sys.argv[1])))
    snapshot = build_snapshot(Files(documents))
    for _ in sys.stdin:
        began = time.process_time()
        walk(replace(snapshot), busy_cluster.NOW)
        print(time.process_time() - began, flush=True)
