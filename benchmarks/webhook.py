"""The webhook's own time for each review, on a large cluster."""

import json
import time
from collections.abc import Iterator

from benchmarks.large_cluster import MODELS, manifests
from benchmarks.samples import Samples, percentile
from gpu_spawner.demo.stand_ins.nodes import GPU
from gpu_spawner.formats import snapshot
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.kind import Json
from gpu_spawner.queue.backends.builtin import Builtin
from gpu_spawner.serving.capacity import CapacityCheck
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
    documents = (Document("", one) for one in (*manifests(), *_serving_objects()))
    source = Files(documents, (*snapshot.KINDS, *KINDS))
    reviews = list(_reviews())
    samples = Samples("The webhook, on 1,000 nodes and 10,000 pods")
    reviewing = []
    for _ in range(_RECOUNTS):
        start = time.process_time()
        capacity = CapacityCheck.of(snapshot.build_snapshot(source), time.time())
        samples.add("a recount, between reviews (CPU ms)", (time.process_time() - start) * 1000)
        reviewer = Reviewer(Policy(source, capacity), lambda _: Builtin.capabilities)
        for body in reviews:
            for answer in (Reviewer.mutate, Reviewer.validate):
                start = time.process_time()
                json.dumps(answer(reviewer, read_request(body)))
                reviewing.append((time.process_time() - start) * 1000)
    samples.add("a review (CPU ms)", *reviewing)
    samples.add("the same, p99", percentile(reviewing, 99), at_most=10)
    samples.show()


def _serving_objects() -> Iterator[Json]:
    yield from quota(100_000, {"default": 100_000})
    for index in range(_RUNTIMES):
        yield runtime("16", name=f"runtime-{index}", serves=f"format-{index}" if index else "onnx")
    for index in range(_SERVICES):
        yield service(1) | {"metadata": {"name": f"model-{index}", "namespace": _TENANT}}


def _reviews() -> Iterator[bytes]:
    """Models and their pods, in shapes that start, wait, never fit or pass the GPU limit."""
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


if __name__ == "__main__":
    main()
