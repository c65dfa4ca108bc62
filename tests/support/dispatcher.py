"""A real `gpu-spawner dispatcher` process, and reading what it writes."""

import base64
import gzip
import json
import subprocess
import sys
import time
from datetime import UTC, datetime

from tests.support.forked import Forked, can_fork
from tests.support.waiting import PATIENCE, eventually

# A test has one namespace, for its work and for the settings and the Lease alike.
SHARED = {"GPU_SPAWNER_SHARE_NAMESPACE": "true"}


class DispatcherProcess:
    """With `fork` false, it starts from nothing, as a benchmark needs."""

    def __init__(self, kubeconfig, log, args=(), env=None, launcher=None, fork=True):
        self._log = log
        command = [*(launcher or [sys.executable, "-m", "gpu_spawner.cli"]), "dispatcher", *args]
        env = {"KUBECONFIG": str(kubeconfig), **SHARED, **(env or {})}
        with log.open("ab") as output:
            if fork and can_fork(command, env):
                self.process = Forked(command, env=env, output=output, cwd=log.parent)
            else:
                self.process = subprocess.Popen(command, env=env, stdout=output, stderr=output)

    def log(self):
        return self._log.read_text()

    def says(self, words, timeout=60):
        eventually(lambda: words in self.log(), timeout)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


def status(cluster, name, namespace=None):
    return cluster.get("AppWrapper", name, namespace).get("status", {})


def reaches(cluster, name, namespace=None, timeout=PATIENCE, **fields):
    """Wait until the wrapper's status has these values, and return it."""
    seen = {}

    def matches():
        seen.clear()
        seen.update(status(cluster, name, namespace))
        return all(seen.get(field) == value for field, value in fields.items())

    try:
        eventually(matches, timeout)
    except AssertionError:
        raise AssertionError(f"{name} never had {fields}. It has {seen}") from None
    return seen


def published(cluster, names):
    """Wait until the published line has these workloads in this order, and return their places."""
    places = {}

    def matches():
        found = cluster.get("ConfigMap", "gpu-spawner-line") or {}
        packed = base64.b64decode(found.get("binaryData", {}).get("places.json.gz", ""))
        line = json.loads(gzip.decompress(packed) or "null")
        places.clear()
        places.update({key.partition("/")[2]: place for key, place in (line or {}).items()})
        return line is not None and list(places) == names

    try:
        eventually(matches)
    except AssertionError:
        raise AssertionError(f"The line was never {names}. It is {list(places)}") from None
    return places


def condition(found, type_):
    return next(one for one in found["conditions"] if one["type"] == type_)


def leave_time(cluster, name, seconds):
    """Move the admission of running work into the past, so that its time limit is this near."""
    limit = reaches(cluster, name, running=1)["terms"]["timeLimit"]
    began = datetime.fromtimestamp(time.time() - limit + seconds, UTC).isoformat()
    cluster.patch("AppWrapper", name, {"status": {"admittedat": began}}, None, "status")


def finish(cluster, name, phase="Succeeded"):
    """End the running pods of a wrapper, as a kubelet would report it."""

    def running():
        pods = cluster.list("Pod", labels={"appwrapper.mcad.ibm.com": name})
        return [pod for pod in pods if pod["status"]["phase"] == "Running"]

    for pod in eventually(running):
        cluster.patch("Pod", pod["metadata"]["name"], {"status": {"phase": phase}}, None, "status")
