"""What steering does to the waits of a production trace, and how true the scheduler's model is."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random

from benchmarks import trace
from benchmarks.plane import new_cluster
from gpu_spawner.core.fit.default_scoring import best_nodes, choose_node, fitting_nodes
from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpu_model import NVIDIA, model_on
from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.scheduling.replay import Run, replay, report
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import Json, convert
from tests.support import manifests
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

_SIZES = (48, 55, 62, 70)
# Some tasks accept just one of these, so each cluster has them all.
_MODELS = ("G2", "G3", "P100", "T4", "V100M16", "V100M32")
_TARGET = 1 / 3
_COMPARED = 300
_RUNNING_AT_ONCE = 30


def draw(gpus: int) -> list[Node]:
    """A node of each model, and then any others up to this size. The size is the seed."""
    nodes = trace.nodes()
    Random(gpus).shuffle(nodes)
    drawn = [next(node for node in nodes if _model(node) == model) for model in _MODELS]
    for node in nodes:
        if node not in drawn and sum(one.allocatable[NVIDIA] for one in [*drawn, node]) <= gpus:
            drawn.append(node)
    return drawn


def _model(node: Node) -> str:
    return model_on(node.labels, NVIDIA).name


def _mean_wait(nodes: list[Node], runs: Sequence[Run], settings: Settings) -> float:
    """At least a second, so that one cluster where nobody waits cannot decide a geometric mean."""
    snapshot = Snapshot(nodes=nodes, settings=settings)
    return max(1, report(snapshot, replay(snapshot, runs)).overall.wait_mean)


def _most_plentiful_first(nodes: list[Node]) -> tuple[str, ...]:
    counts = Counter[str]()
    for node in nodes:
        counts[_model(node)] += node.allocatable[NVIDIA]
    return tuple(model for model, _ in counts.most_common())


def _waits(title: str, runs: Sequence[Run]) -> None:
    print(f"\nMean wait in seconds, and as a share of the scheduler's: {title}")
    print(f"  {'GPUs':>4}{'scheduler':>11}{'pack':>18}{'with modelOrder':>18}")
    shares = []
    for size in _SIZES:
        nodes = draw(size)
        theirs = _mean_wait(nodes, runs, Settings(placement="scheduler"))
        orders = (), _most_plentiful_first(nodes)
        ours = [_mean_wait(nodes, runs, Settings(model_order=order)) for order in orders]
        shares.append([wait / theirs for wait in ours])
        cells = "".join(f"{wait:11,.0f}{wait / theirs:7.3f}" for wait in ours)
        print(f"  {size:4}{theirs:11,.0f}{cells}", flush=True)
    means = map(statistics.geometric_mean, zip(*shares, strict=True))
    cells = "".join(f"{'met' if mean <= _TARGET else 'MISSED':>11}{mean:7.3f}" for mean in means)
    print(f"  {'geometric mean':15}{cells}  at most {_TARGET:.2f}")


def _pod(run: Run) -> Json:
    pod = manifests.pod(run.name, run.gpus, cpu=f"{run.cpu}m", memory=str(run.memory))
    pod["spec"]["terminationGracePeriodSeconds"] = 0
    if run.models:
        models = {"key": "nvidia.com/gpu.product", "operator": "In", "values": list(run.models)}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [models]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        pod["spec"]["affinity"] = {"nodeAffinity": required}
    return pod


def _bound(cluster: Cluster, pod: Json) -> str:
    name = cluster.create(pod)["metadata"]["name"]
    return eventually(lambda: cluster.get("Pod", name)["spec"].get("nodeName"))


def _choices(cluster: Cluster, nodes: list[Node], runs: Sequence[Run]):
    """For each task that has a choice: the real node, the model's, and those that tie with that.

    The model is always shown the pods where the real scheduler put them.
    """
    for node in nodes:
        amounts = node.allocatable
        cluster.add_node(
            node.name, f"{amounts[CPU]}m", str(amounts[MEMORY]), amounts[NVIDIA], node.labels
        )
    # The scheduler learns of nodes in order, so once it has used this one it knows the rest.
    cluster.add_node("last")
    _bound(cluster, manifests.pod("last", nodeSelector={"kubernetes.io/hostname": "last"}))
    room, chance, running = Room(nodes), Random(0), {}
    for run in runs:
        if len(running) == _RUNNING_AT_ONCE:
            cluster.delete("Pod", leaving := chance.choice(list(running)))
            room.give_back([running.pop(leaving)])
        pod = _pod(run)
        asked = convert(pod["spec"], PodSpec).pod_set()
        if fitting := fitting_nodes(room, asked):
            real = _bound(cluster, pod)
            if len(fitting) > 1:
                yield real, choose_node(room, asked, chance), best_nodes(room, asked, fitting)
            running[run.name] = Spot(real, asked.requests)
            room.take([running[run.name]])


def _agreement(runs: Sequence[Run]) -> None:
    with new_cluster() as cluster:
        choices = list(islice(_choices(cluster, draw(max(_SIZES)), runs), _COMPARED))
    tied = [(real, best) for real, _, best in choices if len(best) > 1]
    clear = [(real, best) for real, _, best in choices if len(best) == 1]
    print(f"\nThe model beside kube-scheduler, on {len(choices)} tasks that fit several nodes")
    print(f"  the same node, ties drawn by lot: {sum(real == ours for real, ours, _ in choices)}")
    for title, cases in (("one node scores highest", clear), ("several tie", tied)):
        agreed = sum(real in best for real, best in cases)
        print(f"  {title}: {len(cases)}, and the real choice has that score in {agreed}")


def main() -> None:
    runs = trace.runs()
    print(f"\n{len(runs):,} tasks from {trace.CREDIT}")
    for size in _SIZES:
        kinds = Counter(f"{_model(node)}x{node.allocatable[NVIDIA]}" for node in draw(size))
        print(f"  {size} GPUs:", ", ".join(f"{n} {kind}" for kind, n in sorted(kinds.items())))
    _waits("the tasks as traced", runs)
    _waits("every task takes any model", [replace(run, models=()) for run in runs])
    _agreement(runs)


if __name__ == "__main__":
    main()
