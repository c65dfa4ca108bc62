import math
from decimal import localcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity

from gpu_spawner.core.model.resources import format_amount, parse_amount
from tests.support.manifests import GPU

LARGEST = 2**63 - 1
quantities = st.builds(
    str.__add__,
    st.from_regex(r"\+?([0-9]{1,6}\.?[0-9]{0,4}|\.[0-9]{1,4})", fullmatch=True),
    st.sampled_from(["", *"numkMGTPE", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei", "e3", "E+2", "e-4"]),
)


@pytest.mark.parametrize(("resource", "scale"), [("cpu", 1000), ("memory", 1)])
@given(quantity=quantities)
def test_quantities_mean_what_the_official_client_says(resource, scale, quantity):
    # The client holds n, u and m as floats in some versions, which shows after 15 digits.
    with localcontext(prec=60):
        expected = math.ceil(round(parse_quantity(quantity) * scale, 14))
    assert parse_amount(resource, quantity) == min(expected, LARGEST)


@pytest.mark.parametrize(
    ("resource", "quantity", "amount"),
    [
        ("cpu", 2, 2000),
        ("cpu", 0.1, 100),
        ("cpu", "100u", 1),
        ("memory", "1.5Gi", 3 * 2**29),
        ("memory", "129e6", 129_000_000),
        ("memory", "1E", 10**18),
        ("memory", "1E3", 1000),
        ("memory", "1e003", 1000),
        ("memory", "1e-100", 1),
        ("memory", "1e300", LARGEST),
        ("memory", "1500m", 2),
        (GPU, "1000m", 1),
        (GPU, "1k", 1000),
        (GPU, 2.0, 2),
    ],
)
def test_amounts_are_whole_and_round_up(resource, quantity, amount):
    assert parse_amount(resource, quantity) == amount


@pytest.mark.parametrize(
    "text", ["", "two", "4GB", "4gi", "4K", "1 Gi", "1e", "1e3Mi", "nan", True]
)
def test_what_is_not_a_quantity_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match=r"is not a quantity.*4Gi"):
        parse_amount("memory", text)


@pytest.mark.parametrize(("quantity", "why"), [("-1", "negative"), ("500m", "not a whole number")])
def test_devices_come_in_whole_positive_numbers(quantity, why):
    with pytest.raises(ValueError, match=why):
        parse_amount(GPU, quantity)


@pytest.mark.parametrize(
    ("resource", "quantity"),
    [("cpu", "2"), ("cpu", "1500m"), ("memory", "4Gi"), ("memory", "2G"), (GPU, "1024")],
)
def test_amounts_are_written_as_people_write_them(resource, quantity):
    assert format_amount(resource, parse_amount(resource, quantity)) == quantity


@given(
    st.sampled_from(["cpu", "memory", GPU]), st.integers(0, 4096), st.sampled_from([1, 1000, 2**20])
)
def test_a_written_amount_reads_back_exactly(resource, count, unit):
    assert parse_amount(resource, format_amount(resource, count * unit)) == count * unit
