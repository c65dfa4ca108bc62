"""What a notebook user reads of a budget."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gpu_spawner.core.messages import budgets as words
from gpu_spawner.core.model.budget import HOUR, Balance, Budget, Every
from gpu_spawner.core.model.verdict import OverBudget

# There, the week begins while it is still Sunday in UTC.
TOKYO = ZoneInfo("Asia/Tokyo")
NOW = datetime(2027, 3, 10, tzinfo=TOKYO).timestamp()
JULY = datetime(2027, 7, 1, tzinfo=TOKYO).timestamp()
OWN = 'your own budget "b"'


def balance(used, set_aside=0, hours=20, **fields):
    fields = {"every": Every.WEEK, "each_user": True, "zone": TOKYO} | fields
    budget = Budget("b", "vision", hours, **fields)
    return Balance(budget, "", budget.period(NOW), used, set_aside)


def grant(used, set_aside=0, **fields):
    return balance(used, set_aside, 5000, every=Every.ONCE, each_user=False, **fields)


@pytest.mark.parametrize(
    ("found", "sentence"),
    [
        (balance(7.5), f"{OWN}: 12.5 of 20 hours left, renews Monday."),
        (balance(19.95), f"{OWN}: 0.05 of 20 hours left, renews Monday."),
        (balance(20.2, 1), f"{OWN}: 0 of 20 hours left, renews Monday."),
        (balance(0, every=Every.MONTH), f"{OWN}: 20 of 20 hours left, renews Thursday 1 April."),
        (
            balance(7.5, 4),
            f"{OWN}: 12.5 of 20 hours left, renews Monday. "
            "Your running work has set aside 4 of those.",
        ),
        (
            grant(1000, 6000),
            'team vision\'s budget "b": 4,000 of 5,000 hours left. '
            "The team's running work has set aside all of those.",
        ),
        (
            grant(0, model="Tesla-T4", until=JULY),
            'team vision\'s budget "b" for Tesla T4: 5,000 of 5,000 hours left, '
            "until Wednesday 30 June 2027.",
        ),
    ],
)
def test_a_balance_says_whose_hours_are_left_and_until_when(found, sentence):
    assert words.describe(found) == f"GPU-hours in {sentence}"


def test_a_budget_with_a_fault_shows_no_figures():
    broken = balance(0, fault="spec.hours: it is missing.")
    short = OverBudget(broken, 1, HOUR, 0)
    sentences = {words.describe(broken), words.for_a_server(short), words.for_a_job(short)}
    assert sentences == {'Your own budget "b" cannot be checked. Tell your hub\'s admin.'}
    assert not words.summary(broken)


@pytest.mark.parametrize(
    ("short", "server", "job"),
    [
        (
            OverBudget(balance(15), 2, 8 * HOUR, 9000),
            "2 hours 30 minutes left for 2 GPUs. The budget renews on Monday 15 March. Choose 2 h",
            "To run it sooner, submit it with a time limit of 2 hours 30 minutes or less",
        ),
        (
            OverBudget(balance(20), 1, None, 0, flexible=True),
            f"No GPU-hours are left in {OWN}. The budget renews on Monday 15 March. Start without",
            "renews on Monday 15 March. To run it sooner, ask your hub's admin",
        ),
        (
            OverBudget(grant(10, 4990), 1, HOUR, 0),
            "set aside for running work. Work that ends early gives its hours back.",
            "The budget does not renew.",
        ),
        (
            OverBudget(balance(0), 4, 6 * HOUR, 5 * HOUR),
            "Choose 5 hours or less",
            "more than the whole budget of 20 GPU-hours. To run it, submit it with a time limit",
        ),
    ],
)
def test_a_request_for_more_than_is_left_is_told_what_would_help(short, server, job):
    assert server in words.for_a_server(short)
    assert job in words.for_a_job(short)
