"""Which wrappers a hub takes for its own, and which of those for its servers'."""

from types import SimpleNamespace

import pytest

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.quota.owner import HUB_LABEL
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.hub.base import server_of
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.queue.backends.base import Submission
from tests.support.manifests import wrapper

QUEUE = SimpleNamespace(cluster=SimpleNamespace(settings=Settings(hub_namespaces=("jhub",))))
ADAS = UserPod(QUEUE, "jhub", "jupyter-ada", "ada", 0, labels={}, annotations={})


def submitted(namespace="jhub", name="jupyter-ada", **annotations):
    names = {f"hub.jupyter.org/{key}": value for key, value in annotations.items()}
    manifest = wrapper(name, annotations={"hub.jupyter.org/username": "ada"} | names)
    manifest["metadata"] |= {"namespace": namespace, "labels": {HUB_LABEL: "ours"}}
    found = WRAPPERS.from_json(manifest)
    return Submission(None, WRAPPERS.resource, found.meta, found.workload, None)


@pytest.mark.parametrize(
    ("namespace", "name", "of_the_hub", "adas"),
    [
        ("jhub", "jupyter-ada", True, True),
        ("jhub", "copy", True, False),
        ("batch", "jupyter-ada", False, False),
    ],
)
def test_a_copy_of_a_servers_metadata_is_not_that_server(namespace, name, of_the_hub, adas):
    found, hub = submitted(namespace, name), SimpleNamespace(label="ours", queue=QUEUE)
    assert (HubContext.owns(hub, found), ADAS.is_wrapped_by(found)) == (of_the_hub, adas)


def test_only_a_wrapper_that_names_a_server_is_a_servers():
    assert server_of(submitted(servername="")) == ("ada", "")
    assert server_of(submitted(servername="train")) == ("ada", "train")
    assert server_of(submitted()) is None
