"""An existing MCAD, in any of its API groups."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial

from gpu_spawner.core.messages import admins, users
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
from gpu_spawner.queue.backends.base import Capability, Judge, Submission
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
        forest, workload = self.cluster.snapshot().forest, self.workload(request)
        manifest["metadata"]["labels"] |= owner_of(workload, forest, self.cluster.settings).leaves
        for item in manifest["spec"]["resources"]["GenericItems"]:
            template = item["generictemplate"]
            # MCAD counts pods by this label, and passes it on only to a template that has labels.
            pod_templates.mark(template, {WRAPPER_LABEL: request.name}, {})
            # Its early releases would create the object in `default`.
            template["metadata"].setdefault("namespace", request.namespace)
            # Without this, MCAD holds a finished Job's quota until the wrapper is deleted.
            if template.get("kind") == "Job":
                item["completionstatus"] = "Complete,Failed"
        return manifest

    def scope(self, namespace: str) -> DispatcherScope:
        return DispatcherScope(sets_model_affinity=False, shares_fairly=False, limits_batch=False)

    def judge_on(self, line: Line) -> Judge:
        def judge(workload: Workload) -> Verdict:
            fault = unnameable(leaf for _, leaf in line.state.owner_of(workload).leaves)
            return Verdict(Outcome.INVALID, Fault(fault)) if fault else line.judge(workload)

        return judge

    async def submit(self, request: Request) -> None:
        forest = self.cluster.snapshot().forest
        owner = owner_of(self.workload(request), forest, self.cluster.settings)
        if fault := unnameable(leaf for _, leaf in owner.leaves):
            raise QueueError(f"{request.name}: {fault}")
        await super().submit(request)

    def judge_pods_on(self, line: Line) -> Judge:
        """MCAD admits only wrappers, so no quota applies to other pods."""
        return partial(judge_room, line.allocations)

    def _submission(self, wrapper: Wrapper) -> Submission:
        submission = super()._submission(wrapper)
        if submission.progress.state is State.FAILED:
            return replace(
                submission, progress=replace(submission.progress, notice=users.ENDED_BY_QUEUE)
            )
        # MCAD runs all that it evicts again, so `requeue=False` is ours to keep.
        if (
            submission.progress.state.final
            or wrapper.workload.submitter.requeues
            or not _was_evicted(wrapper)
        ):
            return submission
        ending = Ending(Cause.EVICTED, detail="MCAD took back its quota or its room.")
        words = ending.cause.value, admins.explain_ending(ending), users.explain_ending(ending)
        ended = replace(submission.workload, phase=Phase.ENDED)
        return replace(submission, workload=ended, progress=Progress(State.FAILED, *words))

    async def progress(self, submission: Submission) -> Progress:
        """MCAD's messages mix quota up with room, so the reason is our own verdict."""
        if submission.progress.state is not State.WAITING:
            return submission.progress
        place = (await self.places(submission.meta.namespace)).of(submission.workload)
        if place and Outcome(place.reason).refused:
            self.worker.drop_stale_results()
            place = (await self.places(submission.meta.namespace)).of(submission.workload)
        if place is None or not (place.position or Outcome(place.reason).refused):
            return _DECIDING
        return self.in_line(
            Progress(State.WAITING, place.reason, place.message, place.notice), place
        )


def unnameable(teams: Iterable[str]) -> str:
    """Why MCAD cannot be told of one of these teams, or nothing."""
    team = next((team for team in teams if not is_label_value(team)), "")
    return team and (
        f'MCAD reads a team from a label, and no label can hold "{team}". Rename that quota node '
        f"with at most 63 letters, digits and dashes, and give it to its members with the hub's "
        f"`GPUSpawner.teams`."
    )


def _was_evicted(wrapper: Wrapper) -> bool:
    """MCAD's conditions are a history, from which nothing is removed."""
    waiting = wrapper.workload.phase.in_line
    return any(
        one.reason == "PreemptionTriggered" or (waiting and one.type == "Dispatched")
        for one in wrapper.status.conditions
    )
