"""What a release stored must open whole in every later one."""

from datetime import datetime

import msgspec

from gpu_spawner.core.model.cluster import Additions, Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.formats import dispatcher_state, profile
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.lease import LEASES, DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.node_pools import MACHINE_APIS
from gpu_spawner.hub import GPUSpawner
from tests.compatibility.samples import stored
from tests.support.manifests import GPU

TEAMS = (("teams", "vision"),)


def test_a_running_wrapper_keeps_its_charge_and_its_time_limit():
    manifest = stored("AppWrapper", "jupyter-ada")
    wrapper = WRAPPERS.from_json(manifest)
    workload = wrapper.workload
    assert (workload.phase, workload.admission.teams, workload.request.demand[GPU]) == (
        Phase.RUNNING,
        TEAMS,
        1,
    )
    assert workload.request.time_limit == 8 * 3600
    assert workload.admission.admitted_at == seconds("2026-12-25T20:00:58.649875Z")
    assert (wrapper.workload.submitter.needs_confirmation, wrapper.workload.submitter.requeues) == (
        True,
        False,
    )
    assert as_written(wrapper.status) == manifest["status"]


def test_a_waiting_wrapper_keeps_its_place():
    manifest = stored("AppWrapper", "jupyter-bo")
    wrapper = WRAPPERS.from_json(manifest)
    assert wrapper.workload.phase.in_line
    assert wrapper.workload.queueing.first_seen == seconds("2026-12-25T20:00:59.200469Z")
    assert as_written(wrapper.status) == manifest["status"]


def test_the_rarer_fields_of_a_status_are_kept():
    at = "2026-12-25T20:01:00Z"
    status = {
        **dict.fromkeys(("notbefore", "invitedat", "evictat"), at),
        **dict.fromkeys(("released", "absent", "evicted", "reclaiming"), True),
        **dict.fromkeys(("pending", "Succeeded", "failed", "numberOfRequeueings"), 1),
        "systempriority": 5.0,
        "finisheditems": ["Job/train"],
    }
    assert as_written(msgspec.convert(status, Status)) == status


def test_pods_are_still_charged_to_their_team():
    owner = stored("AppWrapper", "jupyter-ada")["metadata"]["uid"]
    member = PODS.from_json(stored("Pod", "jupyter-ada")).member
    assert member == Membership("jupyter-ada", owner, "Pod/jupyter-ada", TEAMS)
    model = GATED_PODS.from_json(stored("Pod", "model")).workload
    assert (model.phase, model.admission.teams, model.request.demand[GPU]) == (
        Phase.RUNNING,
        TEAMS,
        1,
    )


def test_a_pool_remembers_what_was_added_and_learned():
    found = MACHINE_APIS[0].pools.from_json(stored("MachineSet", "gpus"))
    assert found.pool.additions == Additions(replicas=1, added=1)
    memory = dispatcher_state.LEARNED.from_json(stored("ConfigMap", "gpu-spawner-pools"))
    assert memory[found.pool.key].shape == found.pool.shape.allocatable
    assert memory[found.pool.key].room["memory"] == 31 * 2**30


def test_a_lease_still_gives_its_mandate():
    lease = LEASES.from_json(stored("Lease", "gpu-spawner"))
    assert lease.scope == DispatcherScope(("hub",), reclaim=True, scale_up=True)


def test_a_profile_is_found_and_read():
    data = stored("ConfigMap", profile.object_name("ada"))["data"]
    assert profile.read_profile(data[profile.data_key("")]) == profile.StoredProfile(gpu=1)


async def test_a_spawners_state_is_kept(monkeypatch):
    # Nothing is asked of a cluster, so it needs no credentials.
    monkeypatch.setattr("kubespawner.spawner.load_config", lambda **_: None)
    state = {"pod_name": "jupyter-ada", "ends_at": 1798257658.6, "last_ending": "It was idle."}
    state |= {"gpus_given": "Your server has 1 T4 (15 GB).", "left_line": True}
    state |= {"farewell": "You left the line.", "run_id": "5f", "waited_until": 1798254058.6}
    state |= {"notified": ["started:5f"], "warned": {"idle": 1798255000.0}}
    state |= {"idle_watch": {"warned_at": 1798255000.0, "stops_at": 0, "kept_at": 0, "keeps": 1}}
    state |= {"meanwhile": {"options": {"gpu": 1}, "since": 1798254000.0, "lost": ""}}
    state |= {"options_in_line": {"gpu": 2}}
    spawner = GPUSpawner(_mock=True)
    spawner.load_state(state)
    assert spawner.get_state().items() >= state.items()


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def as_written(status):
    return msgspec.json.decode(msgspec.json.encode(status))
