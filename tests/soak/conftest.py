from pathlib import Path

import pytest

from tests.soak.builds import Build
from tests.support import release
from tests.support.versions import start_either_hub

__all__ = ["start_either_hub"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.soak)


@pytest.fixture
def released(tmp_path_factory):
    try:
        root = release.install(tmp_path_factory.mktemp("release"), release.LAST)
    except release.NotInHistory as error:
        pytest.skip(str(error))
    return Build(root, tmp_path_factory.mktemp("notes"))


@pytest.fixture
def today(tmp_path_factory):
    return Build(Path(__file__).parents[2], tmp_path_factory.mktemp("notes"))
