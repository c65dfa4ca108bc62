"""The line against a model that keeps its own sums and shares no code with the ledger."""

from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from tests.support.manifests import GPU
from tests.support.records import changed, node, pod, quota, snapshot, workload

PARENTS = {"root": "", "dept": "root", "a": "dept", "b": "dept", "c": "root"}
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def path(name):
    return [name, *path(PARENTS[name])] if name else []


def team(work):
    return work.submitter.labels[TEAM_LABEL]


@dataclass
class Model:
    """One machine and one tree. Pods outlive their work until `collect` is called."""

    gpus: int
    amounts: dict
    hard: set
    reclaim: bool = False
    work: dict = field(default_factory=dict)
    with_pods: dict = field(default_factory=dict)
    clock: int = 0

    def submit(self, name, gpus, priority):
        self.clock += 1
        work = workload(
            gpus=gpus, name=f"w{self.clock}", team=name, priority=priority, created=self.clock
        )
        self.work[work.key] = work
        return work

    def change(self, key, **fields):
        self.work[key] = changed(self.work[key], **fields)

    def keys(self, phase):
        return [key for key, work in self.work.items() if work.phase is phase]

    def collect(self):
        self.with_pods = {key: self.work[key] for key in self.keys(Phase.RUNNING)}

    def line(self, shuffle=None):
        records = [node("n", gpus=self.gpus), *self.work.values()]
        for name, parent in PARENTS.items():
            records.append(quota(name, parent, gpus=self.amounts[name], hard=name in self.hard))
        for work in self.with_pods.values():
            member = Membership(work.name, teams=(("teams", team(work)),))
            records.append(pod("n", gpus=work.request.demand[GPU], member=member))
        if shuffle:
            shuffle(records)
        return whole_pass(snapshot(*records, reclaim=self.reclaim), self.clock)

    def dispatch(self):
        line = self.line()
        for work in line.admitted:
            self.change(work.key, phase=Phase.RUNNING, admitted_at=self.clock)
            self.with_pods[work.key] = work
        for key in self.keys(Phase.WAITING) + self.keys(Phase.PREEMPTING):
            self.change(key, phase=Phase.PREEMPTING if key in line.preempting else Phase.WAITING)
        for key in line.victims:
            self.change(key, phase=Phase.WAITING, admitted_at=0, was_evicted=True)
        return line

    def settle(self):
        """Whether a pass comes that changes nothing."""
        for _ in range(2 * len(self.work) + 2):
            self.collect()
            line = self.dispatch()
            assert self.holds(self.with_pods.values())
            if not (line.admitted or line.victims):
                return True
        return False

    def used(self, name, running):
        return sum(work.request.demand[GPU] for work in running if name in path(team(work)))

    def holds(self, running):
        return self.used("root", running) <= self.gpus and all(
            self.used(name, running) <= self.amounts[name] for name in {"root", *self.hard}
        )

    def entitles(self, preemptor, running):
        together, name = [*running, preemptor], team(preemptor)
        return self.holds(together) and self.used(name, together) <= self.amounts[name]


def models(**fields):
    amounts = {name: st.integers(0, 4) for name in PARENTS} | {"root": st.integers(3, 6)}
    hard = st.sets(st.sampled_from(list(PARENTS)), max_size=2)
    fields = {name: st.just(value) for name, value in fields.items()}
    return st.builds(Model, st.integers(3, 8), st.fixed_dictionaries(amounts), hard, **fields)


requests = st.tuples(st.sampled_from("abc"), st.integers(1, 3), st.integers(0, 2))
events = st.tuples(
    st.sampled_from(["submit", "submit", "submit", "finish", "delete", "collect", "restart"]),
    requests,
)


@seeded
@given(models(), st.lists(events, min_size=8, max_size=20), st.randoms(use_true_random=False))
def test_no_history_passes_a_hard_limit_or_leaves_admissible_work_waiting(model, history, random):
    for event, request in history:
        if event == "submit":
            model.submit(*request)
        elif event == "finish" and (running := model.keys(Phase.RUNNING)):
            model.change(random.choice(running), phase=Phase.ENDED)
        elif event == "delete" and model.work:
            del model.work[random.choice(list(model.work))]
        elif event == "collect":
            model.collect()
        elif event == "restart":
            before, after = model.line(), model.line(random.shuffle)
            assert (after.admitted, after.verdicts) == (before.admitted, before.verdicts)
        model.dispatch()
        running = list(model.with_pods.values())
        assert model.holds(running)
        # Room that pods are about to leave is promised to the first in line.
        is_settled = model.with_pods.keys() == set(model.keys(Phase.RUNNING))
        for key in model.keys(Phase.WAITING) if is_settled else ():
            assert not model.holds([*running, model.work[key]])


@settings(seeded, max_examples=200)
@given(models(), st.lists(requests, min_size=5, max_size=8), requests)
def test_victims_are_as_few_as_will_do_and_the_preemptor_then_starts(model, earlier, request):
    for one in earlier:
        model.submit(*one)
        model.dispatch()
    model.work = {key: model.work[key] for key in model.keys(Phase.RUNNING)}
    model.reclaim = True
    preemptor = model.submit(*request)
    victims = [model.work[key] for key in model.dispatch().victims]
    if not victims:
        return
    running = list(model.with_pods.values())
    spared = [work for work in running if work.key not in {victim.key for victim in victims}]
    assert model.entitles(preemptor, spared)
    for victim in victims:
        assert not model.entitles(preemptor, [*spared, victim])
        if team(victim) == team(preemptor):
            assert victim.request.priority < preemptor.request.priority
        for name in set(path(team(victim))) - set(path(team(preemptor))):
            assert model.used(name, running) > model.amounts[name]
    model.collect()
    assert preemptor.key in {work.key for work in model.dispatch().admitted}


@seeded
@given(
    models(reclaim=True),
    st.lists(st.lists(requests, min_size=1, max_size=4), min_size=3, max_size=5),
)
def test_reclaim_always_comes_to_rest(model, bursts):
    for burst in bursts:
        for request in burst:
            model.submit(*request)
        assert model.settle()
