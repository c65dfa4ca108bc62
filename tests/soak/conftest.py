import pytest

from tests.soak.audit import Audit


@pytest.fixture
def audit(cluster):
    return Audit(cluster)
