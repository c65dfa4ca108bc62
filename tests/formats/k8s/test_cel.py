"""Selectors mean what they do to kube-scheduler, or else are left to it."""

import pytest

from gpu_spawner.formats.k8s.cel import evaluate
from gpu_spawner.formats.k8s.dra_devices import RESOURCE_SLICES
from tests.support.claims import MEMORY, PRODUCT, SELECTORS, VERSIONED, listing

[DEVICE] = RESOURCE_SLICES.from_json(listing("n", VERSIONED)).devices


@pytest.mark.parametrize(("expression", "matches"), SELECTORS.items())
def test_a_selector_is_evaluated(expression, matches):
    assert evaluate(expression, DEVICE) is matches


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "device.driver ==",
        PRODUCT,
        f"{PRODUCT}.unheardOf()",
        "device.attributes['other.io'].absent == 1",
        f"{MEMORY}.isLessThan(quantity('lots'))",
        "semver('1.0.0-rc.1').isLessThan(semver('1.0.0'))",
        "(" * 500 + "true" + ")" * 500,
        "[1].all(a, [1].all(b, [1].all(c, true)))",
        "'a'.replace('a', 'aa') == 'aa'",
        "'ab'.split('').size() == 2",
        "cel.bind(a, 'a', a + a + a + a + a + a) == ''",
        "device.driver.matches('^.{300}$')",
        "device.attributes['gpu.nvidia.com'].?productName",
    ],
    ids=lambda expression: expression[:40],
)
def test_one_that_fails_or_could_be_costly_has_no_answer(expression):
    assert evaluate(expression, DEVICE) is None


def test_a_fact_whose_name_is_worked_out_is_still_seen():
    assert evaluate("'MEMORY'.lowerAscii() in device.capacity['gpu.nvidia.com']", DEVICE)
