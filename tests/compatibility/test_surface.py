from tests.compatibility.surface import listed, present


def test_no_released_name_has_gone():
    assert listed() - present() == set()


def test_a_name_becomes_public_only_on_purpose():
    assert present() - listed() == set(), "run: python -m tests.compatibility.surface"
