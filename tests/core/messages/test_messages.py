import re
from typing import get_args

import pytest

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model import verdict as v
from gpu_spawner.core.model.budget import Balance, Budget, Every
from gpu_spawner.core.model.constraints import Taint
from gpu_spawner.core.model.gpus import GpuModel, GpuNeed
from gpu_spawner.core.model.reservation import Reservation
from tests.support.records import GPU, ZONE, node, pod, pod_set, snapshot, verdict, volume

JARGON = re.compile(
    r"taint|tolerat|allocatable|\bnodes?\b|\bpods?\b|affinity|selector|cordon|namespace|claim"
    r"|ephemeral|schedul|kube|\.com/|\bDRA\b|\b40[0-9]\b",
    re.IGNORECASE,
)
RESOURCES = [GPU, "cpu", "memory", "ephemeral-storage", "pods"]
T4 = GpuModel(name="Tesla-T4", memory=15360)
ROOM = [
    *(v.RoomShortfall(resource, 2, free, "node-1") for resource in RESOURCES for free in (0, 1)),
    v.RoomShortfall(GPU, 2, 1, "node-1", kept=True),
    v.TooManyPods(3, 2),
    v.Untolerated(Taint(GPU), "node-1"),
    v.Unselected(),
    v.VolumeElsewhere("claim-ada", "us-east-1a"),
    v.OutOfService("node-1"),
    v.NeedsNodes(("gpu",), autoscaled=False),
    v.PoolsSpent(("gpu",)),
    v.PoolsSpent(("gpu",), unsuited=True),
    v.AtMaxSize(),
    v.BeyondPools(),
    v.Missing(GPU),
    v.Missing("nodes"),
    v.NotTogether((GPU, "amd.com/gpu")),
]
BUDGETS = [
    Budget("grant", "a", 500),
    Budget("course", "a", 20, Every.WEEK, each_user=True, model="Tesla-T4"),
    Budget("broken", "a", 0, fault="spec.timeZone: it is wrong."),
]
SHORT = [
    v.OverBudget(Balance(one, "", one.period(0), 1, 1), 1, 7200, fits)
    for one in BUDGETS
    for fits in (0, 3660)
]
VERDICTS = [
    v.STARTS_NOW,
    v.Verdict(v.Outcome.STARTS_NOW, cut_to_budget=SHORT[1]),
    *(v.Verdict(v.Outcome.WAITS_FOR_QUOTA, one) for one in SHORT),
    *(
        v.Verdict(v.Outcome.WAITS_FOR_CAPACITY, v.Reserved(one, 3600, 7200, 4500, 900))
        for one in (Reservation("class", 3600, team="a"), Reservation("repair", 3600, node="n"))
    ),
    *(
        v.Verdict(v.Outcome.WAITS_FOR_CAPACITY, obstacle)
        for obstacle in [
            v.VolumeInUse("claim-ada", "jupyter-ada", "node-1"),
            v.VolumeInUse("claim-ada", "job-ada-7", "node-1", exclusive=True, job="7"),
            v.VolumeAttached("claim-ada", "jupyter-ada", "node-1"),
            v.VolumePromised("claim-ada", "AppWrapper hub/first"),
            v.NoSpareRoom(),
            v.SpareLeaving(),
        ]
    ),
    v.Verdict(v.Outcome.NEVER_FITS, v.SharedGpu(GPU)),
    v.Verdict(v.Outcome.NEVER_FITS, v.NoSuchGpu(GpuNeed(("A100",), 40960), (T4,))),
    *(
        v.Verdict(
            outcome, v.QuotaShortfall("teams", "vision", "gpu-model/A100", 2, 1, most, instead=T4)
        )
        for outcome, most in [(v.Outcome.WAITS_FOR_QUOTA, 2), (v.Outcome.OVER_QUOTA, 1)]
    ),
    v.Verdict(v.Outcome.INVALID, v.Fault("The team does not exist.")),
    *(v.Verdict(v.Outcome.NEVER_FITS, obstacle) for obstacle in ROOM),
    *(v.Verdict(v.Outcome.WAITS_FOR_CAPACITY, obstacle) for obstacle in ROOM),
    *(v.Verdict(v.Outcome.UNKNOWN, v.Unseen(what, "403 for nodes")) for what in v.Blind),
    *(
        v.Verdict(outcome, shortfall)
        for outcome, asked in [(v.Outcome.WAITS_FOR_QUOTA, 1), (v.Outcome.OVER_QUOTA, 5)]
        for resource in RESOURCES
        for shortfall in [
            v.QuotaShortfall("teams", "vision", resource, asked, 4, 4),
            v.NamespaceShortfall("hub", "limits", resource, resource, asked, 4, 4),
        ]
    ),
]


def test_every_kind_of_obstacle_is_tried_here():
    assert {type(one.obstacle) for one in VERDICTS if one.obstacle} == set(get_args(v.Obstacle))


def test_users_get_whole_sentences_with_no_kubernetes_jargon():
    sentences = map(users.explain, VERDICTS)
    assert [s for s in sentences if JARGON.search(s) or not re.fullmatch(r"[A-Z].*\.", s)] == []


def test_only_a_shortage_of_room_says_the_word_that_buys_machines():
    assert {one.obstacle for one in VERDICTS if "Insufficient" in admins.explain(one)} == set(ROOM)


@pytest.mark.parametrize(
    ("asked", "sentence"),
    [
        (
            pod_set(gpus=4),
            "You asked for 4 GPUs, but the largest machine has 2. Choose 2 or fewer.",
        ),
        (
            pod_set(gpus=2),
            "Waiting for room: you asked for 2 GPUs, and no suitable machine has more than 1 free.",
        ),
        (
            pod_set(memory="64Gi"),
            "You asked for 64 GB of memory, but the largest machine has 32 GB. "
            "Choose a smaller server.",
        ),
        (
            pod_set(gpus=1, claims=("home",)),
            "Your home folder is stored in us-east-1b, where no machine can run this server. "
            "Choose another kind of server, or ask your hub's admin to move it.",
        ),
    ],
)
def test_a_sentence_says_what_happened_and_what_to_do(asked, sentence):
    machine = node("a", gpus=2, labels={ZONE: "us-east-1a"})
    cluster = snapshot(machine, pod("a", gpus=1), volume("home", "us-east-1b"))
    assert users.explain(verdict(asked, cluster)) == sentence


def test_admins_are_told_the_taint_and_the_node():
    cluster = snapshot(node("a", gpus=1, taints=(Taint("team", "vision"),)))
    assert "a has team=vision:NoSchedule" in admins.explain(verdict(pod_set(gpus=1), cluster))
