"""What has changed in the cluster, collected for whoever keeps a `ClusterState` up to date."""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.core.scheduling.state import Changes, ClusterState
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS
from gpu_spawner.formats.appwrapper.item import Created
from gpu_spawner.formats.appwrapper.wrapper import LATER_WRAPPERS, WRAPPERS, Wrapper
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.snapshot import queued_workload, wrapper_kind
from gpu_spawner.kube.cluster import Cluster

# Past this many changes, counting from nothing is as quick, and nothing more need be remembered.
_MOST_CHANGES = 20_000
_COUNTED: tuple[Kind[Any], ...] = (PODS, WRAPPERS, LATER_WRAPPERS, GATED_PODS)


@dataclass(frozen=True, slots=True)
class Update:
    snapshot: Snapshot
    changes: Changes | None  # None when anything may have changed
    touched: Set[str]  # the workloads whose own object, pods or items have changed

    def applied_to(self, state: ClusterState | None) -> ClusterState:
        """`state` must be the result of the update before this one."""
        if state is None or self.changes is None:
            return ClusterState(self.snapshot)
        return state.after(self.snapshot, self.changes)


class Feed:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._wrappers = WRAPPERS
        self._start_again()
        self._complete = False
        cluster.subscribe(self._note)

    def take(self) -> Update:
        """The cluster now, and how it differs from the last time that this was called."""
        kind = wrapper_kind(self._cluster)
        complete, self._wrappers = self._complete and kind is self._wrappers, kind
        changes = Changes(self._pods, self._workloads) if complete else None
        update = Update(self._cluster.snapshot(), changes, self._touched)
        self._start_again()
        return update

    def _start_again(self) -> None:
        self._pods: dict[str, Pod | None] = {}
        self._workloads: dict[str, Workload | None] = {}
        self._touched: set[str] = set()
        self._complete = True

    def _note(self, kind: Kind[Any], old: Any, new: Any) -> None:
        record = old if new is None else new
        too_many = len(self._pods) + len(self._touched) > _MOST_CHANGES
        if too_many or (record is None and kind in _COUNTED):
            self._start_again()
            self._complete = False
        if isinstance(record, Pod):
            self._pods[record.key] = new
            self._touched.update(pod.owner for pod in (old, new) if pod and pod.member)
        elif isinstance(record, Created):
            self._touched.add(record.owner)
        elif isinstance(record, Wrapper) and kind in (self._wrappers, GATED_PODS):
            self._touched.add(record.workload.key)
            if (workload := queued_workload(new)) != queued_workload(old):
                self._workloads[record.workload.key] = workload
