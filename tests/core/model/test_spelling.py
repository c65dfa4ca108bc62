import pytest

from gpu_spawner.core.model.spelling import suggest

MANY = [f"team-{n}" for n in range(5000)] + ["vision", "ml", "x" * 10**6]


@pytest.mark.parametrize(
    ("written", "meant"),
    [("visoin", "vision"), ("taem-4321", "team-4321"), ("mll", "ml"), ("q", ""), ("x" * 999, "")],
    ids=lambda name: name[:10],
)
def test_the_nearest_name_is_found_among_thousands(written, meant):
    assert suggest(written, MANY) == (f' Did you mean "{meant}"?' if meant else "")
