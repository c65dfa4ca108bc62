"""The back end for an existing MCAD, in any of its API groups. We predict its line."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial

from gpu_spawner.core.messages import users
from gpu_spawner.core.model.verdict import Fault, Outcome, Verdict
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.owner import owner_of
from gpu_spawner.core.scheduling.admission.judge import judge_room
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import WRAPPER_LABEL
from gpu_spawner.formats.kind import Json, is_label_value
from gpu_spawner.queue.backends.base import Capability, Judge, Submission, ended, waiting_at
from gpu_spawner.queue.backends.wrappers import Wrappers
from gpu_spawner.queue.records import Progress, QueueError, Request, State

_DECIDING = Progress(State.WAITING, "", "MCAD has not admitted it yet.", users.QUEUE_DECIDING)


class Mcad(Wrappers):
    name = "mcad"
    title = "MCAD"
    capabilities = frozenset({Capability.LINE, Capability.PRIORITY})

    def manifest(self, request: Request) -> Json:
        manifest = super().manifest(
            replace(request, objects=deepcopy(request.objects), attended=False)
        )
        # MCAD knows a team only by each tree's own label, and has none of our defaults.
        manifest["metadata"]["labels"] |= self._leaves(request)
        for item in manifest["spec"]["resources"]["GenericItems"]:
            template = item["generictemplate"]
            # MCAD counts pods by this label, and passes it on only to a template that has labels.
            pod_templates.mark(template, {WRAPPER_LABEL: request.name}, {})
            pod_templates.protect_gpu_pods(template, self.cluster.settings)
            # Its early releases would create the object in `default`.
            template["metadata"].setdefault("namespace", request.namespace)
            # Without this, MCAD holds a finished Job's quota until the wrapper is deleted.
            if template.get("kind") == "Job":
                item["completionstatus"] = "Complete,Failed"
        return manifest

    def scope(self, namespace: str) -> DispatcherScope:
        return DispatcherScope(
            sets_model_affinity=self.can(Capability.MODEL_QUOTA),
            chooses_source=self.can(Capability.ANY_SOURCE),
            shares_fairly=self.can(Capability.FAIR_SHARE),
            limits_batch=self.can(Capability.BATCH_LIMITS),
            keeps_budgets=self.can(Capability.BUDGETS),
        )

    def team_fault(self, teams: Iterable[str]) -> str:
        team = next((team for team in teams if not is_label_value(team)), "")
        return team and (
            f'MCAD reads a team from a label, and no label can hold "{team}". Rename that quota '
            f"node with at most 63 letters, digits and dashes, and give it to its members with the "
            f"hub's `GPUSpawner.teams`."
        )

    def judge_on(self, line: Line) -> Judge:
        def judge(workload: Workload) -> Verdict:
            fault = self.team_fault(leaf for _, leaf in line.state.owner_of(workload).leaves)
            return Verdict(Outcome.INVALID, Fault(fault)) if fault else line.judge(workload)

        return judge

    async def submit(self, request: Request) -> None:
        if fault := self.team_fault(self._leaves(request).values()):
            raise QueueError(f"{request.name}: {fault}")
        await super().submit(request)

    def _leaves(self, request: Request) -> dict[str, str]:
        """Return the request's team in each quota tree."""
        forest = self.cluster.snapshot().forest
        return dict(owner_of(self.workload(request), forest, self.cluster.settings).leaves)

    def judge_pods_on(self, line: Line) -> Judge:
        # MCAD admits only wrappers, so no quota applies to other pods.
        return partial(judge_room, line.allocations)

    def _submission(self, wrapper: Wrapper) -> Submission:
        found = super()._submission(wrapper)
        if found.progress.state is State.FAILED:
            return replace(found, progress=replace(found.progress, notice=users.ENDED_BY_QUEUE))
        # MCAD runs all that it evicts again, so `requeue=False` is ours to keep.
        may_run_again = wrapper.workload.submitter.requeues
        if found.progress.state.final or may_run_again or not _was_evicted(wrapper):
            return found
        evicted = ended(Ending(Cause.EVICTED, detail="MCAD took back its quota or its room."))
        return replace(found, workload=replace(found.workload, phase=Phase.ENDED), progress=evicted)

    async def progress(self, submission: Submission) -> Progress:
        if submission.progress.state is not State.WAITING:
            return submission.progress
        # MCAD's messages mix quota up with room, so the reason is our own verdict.
        place = (await self.places(submission.meta.namespace)).of(submission.workload)
        if place and Outcome(place.reason).refused:
            self.worker.drop_stale_results()
            place = (await self.places(submission.meta.namespace)).of(submission.workload)
        if place is None or not (place.position or Outcome(place.reason).refused):
            return _DECIDING
        return self.with_place(waiting_at(place), place)


def _was_evicted(wrapper: Wrapper) -> bool:
    # MCAD's conditions are a history, from which nothing is removed.
    waiting = wrapper.workload.phase.in_line
    return any(
        one.reason == "PreemptionTriggered" or (waiting and one.type == "Dispatched")
        for one in wrapper.status.conditions
    )
