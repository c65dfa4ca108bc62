from gpu_spawner.queue.backends.base import Capability
from tests.docs import back_ends


def test_the_table_has_every_capability_as_each_back_end_declares_it():
    assert back_ends.ROWS.keys() == set(Capability)
    assert back_ends.PAGE.read_text() == back_ends.page(), "run: python -m tests.docs.back_ends"
