"""The hub's own routes that we serve in its place."""

import pytest

from gpu_spawner.hub.upstream.handlers import ServerApiHandler, SpawnPageHandler, in_place_of_base


@pytest.mark.parametrize(
    ("base", "path"),
    [(ServerApiHandler, "/api/users/([^/]+)/server"), (SpawnPageHandler, "/spawn")],
)
def test_a_subclass_takes_the_paths_and_the_name_of_its_base(base, path):
    class Ours(base):
        pass

    assert (path, Ours) in in_place_of_base(Ours)
    assert (Ours.__module__, Ours.__name__) == (base.__module__, base.__name__)
