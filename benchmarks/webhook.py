"""The webhook's own time for each review, on a large cluster.

docs/performance.md has the method and the figures.
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator

from benchmarks.large_cluster import MODELS, PODS_PER_NODE, manifests
from gpu_spawner.core.line import walk
from gpu_spawner.demo.nodes import GPU
from gpu_spawner.formats import snapshot
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.kind import Json
from gpu_spawner.serving.outlook import Outlook
from gpu_spawner.serving.policy import KINDS, Policy
from gpu_spawner.serving.reviews import Reviewer, read_request
from tests.support.manifests import quota
from tests.support.serving import runtime, service
from tests.support.webhook import replica

_RECOUNTS = 20
_RUNTIMES = 20
_SERVICES = 500
_TENANT = "models"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000, help="how many (default: 1000)")
    node_count = parser.parse_args().nodes
    print(f"Reading {node_count} nodes and {node_count * PODS_PER_NODE} pods", flush=True)
    documents = (Document("", one) for one in (*manifests(node_count), *_serving_objects()))
    source = Files(documents, (*snapshot.KINDS, *KINDS))
    reviews = list(_reviews())
    reviewing, recounting = [], []
    for _ in range(_RECOUNTS):
        start = time.process_time()
        outlook = Outlook(walk(snapshot.build_snapshot(source), time.time()).standing)
        outlook.prepare()
        recounting.append(time.process_time() - start)
        reviewer = Reviewer(Policy(source, outlook), lambda _: "builtin")
        for body in reviews:
            for answer in (Reviewer.mutate, Reviewer.validate):
                start = time.process_time()
                json.dumps(answer(reviewer, read_request(body)))
                reviewing.append(time.process_time() - start)
    _show("a review", reviewing)
    _show("a recount, between reviews", recounting)


def _serving_objects() -> Iterator[Json]:
    yield from quota(100_000, {"default": 100_000})
    for index in range(_RUNTIMES):
        yield runtime("16", name=f"runtime-{index}", serves=f"format-{index}" if index else "onnx")
    for index in range(_SERVICES):
        yield service(1) | {"metadata": {"name": f"model-{index}", "namespace": _TENANT}}


def _reviews() -> Iterator[bytes]:
    """Models and their pods, in shapes that start, wait, never fit or pass the ceiling."""
    for gpus in (1, 2, 4, 16, 32):
        for product, _, _ in MODELS:
            placement = {"nodeSelector": {f"{GPU}.product": product}}
            model = service(gpus, predictor=placement)
            model["spec"]["predictor"]["model"]["resources"]["requests"] = {GPU: gpus}
            pod = replica("replica", gpus, of=f"model-{_SERVICES - 1}", **placement)
            for new, old in ((model, None), (model, service(1)), (pod, None)):
                request = {
                    "uid": "1",
                    "kind": {"kind": new["kind"]},
                    "operation": "UPDATE" if old else "CREATE",
                    "namespace": _TENANT,
                    "object": new,
                    "oldObject": old,
                }
                yield json.dumps({"request": request}).encode()


def _show(name: str, seconds: list[float]) -> None:
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    median, p99, most = (1000 * value for value in (cuts[49], cuts[98], max(seconds)))
    print(
        f"{name}: median {median:.1f}, p99 {p99:.1f}, most {most:.1f} CPU ms in {len(seconds)} runs"
    )


if __name__ == "__main__":
    main()
