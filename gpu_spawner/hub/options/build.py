"""Applying a user's options to the pod that KubeSpawner builds, and checking the result."""

from dataclasses import replace

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.verdict import SharedGpu
from gpu_spawner.core.scheduling.queries.preview import clear_of_maintenance
from gpu_spawner.formats.k8s.pod_edits import require_nodes
from gpu_spawner.formats.kind import FormatError, Json
from gpu_spawner.hub import configured
from gpu_spawner.hub.base import Overrides
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.options.choices import Choices
from gpu_spawner.hub.options.gpus import Candidate, Trial
from gpu_spawner.hub.options.names import GPU
from gpu_spawner.hub.options.pod_preview import SHAPING_TRAITS, preview_pod
from gpu_spawner.hub.options.resolve import NOT_OFFERED
from gpu_spawner.hub.options.site_rules import user_chooses_gpus
from gpu_spawner.hub.pod import admission
from gpu_spawner.hub.pod.user_pod import Terms


class PodBuilder:
    """The steps for one pod, in the order in which they come."""

    def __init__(self, choices: Choices) -> None:
        self._choices, self._spawner = choices, choices.spawner
        self._candidate = Candidate()
        self._model_labels: set[str] = set()  # those that `add_gpus` put in the node selector
        self._before_gpus = Overrides(choices.spawner)

    async def add_gpus(self, asked: Json) -> bool:
        """Add the GPUs that the user chose to the spawner's traits, after a profile's overrides.

        Hooks and overrides have run since the options were read, and may deny the choice. Then a
        count that was `asked` for is refused, and for any other this returns False.
        """
        spawner, choices = self._spawner, self._choices
        if not choices.chosen_gpus(spawner.user_options)[0]:
            return True
        if user_chooses_gpus(spawner, choices.profiles, choices.queue.cluster.settings):
            await self._add_gpus(spawner.user_options)
            return True
        if GPU in asked:
            raise Refusal(NOT_OFFERED)
        return False

    async def _add_gpus(self, options: Json) -> None:
        spawner, gpus = self._spawner, self._choices.gpus
        count, need = self._choices.chosen_gpus(options)
        best, *_ = await gpus.trials(preview_pod(spawner), self._choices.terms(options), count)
        if not gpus.candidates(need, count):
            raise Refusal(best.sentence, best.verdict.outcome.value)
        if isinstance(best.verdict.obstacle, SharedGpu):
            raise Refusal(users.explain(best.verdict))
        self._candidate, model = best.candidate, best.candidate.model
        self._before_gpus.protect(SHAPING_TRAITS)
        for name in configured.RESOURCE_TRAITS:
            setattr(spawner, name, getattr(spawner, name) | {model.resource: str(count)})
        selector = gpus.labels.selector(model, spawner.node_selector)
        self._model_labels = selector.keys() - spawner.node_selector.keys()
        spawner.node_selector |= selector

    def forget_gpus(self) -> None:
        """Undo `add_gpus`."""
        self._before_gpus.undo()
        self._candidate = Candidate()

    def without_gpus(self, pod: Json) -> Json:
        """Return a copy of the pod with no GPUs. The site's own node selector stands."""
        pod = self._choices.without_gpus(pod)
        for label in self._model_labels:
            (pod["spec"].get("nodeSelector") or {}).pop(label, None)
        return pod

    async def finish(self, pod: Json, options: Json) -> Terms:
        """Add the namespace, the stored environment and what goes with GPUs and volumes."""
        choices, namespace = self._choices, self._spawner.namespace
        pod["metadata"]["namespace"] = namespace
        env = pod["spec"]["containers"][0].setdefault("env", [])
        taken = {variable["name"] for variable in env}
        allowed = list(self._spawner.stored_env_allowed)
        stored = await choices.store.environment(choices.stored, allowed, namespace)
        env += (variable for variable in stored if variable["name"] not in taken)
        annotations = pod["metadata"].get("annotations") or ()
        try:
            choices.gpus.settle(pod["spec"], self._candidate, annotations)
        except FormatError as error:
            raise Refusal(f"This server is misconfigured. Tell your hub's admin: {error}") from None
        await choices.gpus.join_volumes(pod)
        return replace(choices.terms(options), need=self._candidate.need)

    async def check(self, pod: Json, dry_run: Json, terms: Terms) -> Trial:
        """Judge the pod as its dry run returned it. Raises `Refusal` if it can never run."""
        admission.adopt(pod, dry_run)
        self._choices.queue.worker.drop_stale_results()
        trial = await self._choices.gpus.judge(dry_run, terms)
        if trial.verdict.outcome.refused and not trial.keeps_place:
            why = trial.refusal or admins.explain(trial.verdict)
            self._spawner.log.warning("Refusing %s: %s", pod["metadata"]["name"], why)
            raise Refusal(trial.sentence, trial.verdict.outcome.value)
        return trial

    async def hold_to_volumes(self, pod: Json, terms: Terms, is_queued: bool) -> None:
        """Hold a server to the node of its volumes. Raises `Refusal` if it would only hang."""
        gpus = self._choices.gpus
        if volumes := await gpus.join_volumes(pod):
            if not is_queued and volumes.are_in_use():
                self._choices.queue.worker.drop_stale_results()
                trial = await gpus.judge(pod, terms)
                if trial.refusal:
                    raise Refusal(trial.refusal, trial.verdict.outcome.value)
            volumes.hold_to_node(is_queued)

    async def avoid_maintenance(self, pod: Json, terms: Terms) -> None:
        """Keep a pod that does not queue off the nodes that are due to go down."""
        gpus, run = self._choices.gpus, self._choices.queue.worker.run
        if any(one.node for one in gpus.allocations.snapshot.reservations):
            workload = (await gpus.judge(pod, terms)).workload
            if clear := await run(clear_of_maintenance, gpus.allocations, workload):
                require_nodes(pod["spec"], clear)
