import pytest

from gpu_spawner.core.model.gpus import ANY_GPU, GpuNeed
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, annotations_for
from gpu_spawner.hub.options.gpus import is_same_request
from gpu_spawner.queue.backends.base import Submission
from tests.support.manifests import wrapper

NEEDS = [ANY_GPU, GpuNeed(memory=40960), GpuNeed(("T4", "L4")), GpuNeed(("A100", "H100"))]


@pytest.mark.parametrize("kept", NEEDS)
def test_a_place_shields_from_refusal_only_the_need_that_it_was_taken_for(kept):
    record = WRAPPERS.from_json(wrapper("ada", annotations=annotations_for(kept)))
    submission = Submission(None, None, record.meta, record.workload, None)
    assert [need for need in NEEDS if is_same_request(record.workload, need, submission)] == [kept]
