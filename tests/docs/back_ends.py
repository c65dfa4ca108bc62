"""The table of what each back end can do. Run this module to rewrite it in its page."""

from pathlib import Path

from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.backends.builtin import Builtin
from gpu_spawner.queue.backends.kueue import Kueue
from gpu_spawner.queue.backends.mcad import Mcad

PAGE = Path(__file__).parents[2] / "docs" / "back-ends.md"
BEGIN = "<!-- Generated from the back ends' capabilities by `python -m tests.docs.back_ends`. -->\n"
END = "<!-- End of the generated table. -->\n"
BACK_ENDS = Builtin, Mcad, Kueue

# What each capability gives a site. A row may have a remark on a back end's yes or no.
ROWS = {
    Capability.LOCAL_QUEUES: {"LocalQueues as teams, in place of a [quota tree](quotas.md)": {}},
    Capability.LINE: {
        "[Idle limit](idle.md), and a [warning](idle.md#other-warnings) before it": {
            Mcad: "on our prediction"
        },
        "The [metric](operating.md#metrics) and the alert for the longest wait": {
            Mcad: "from the hub, on our prediction"
        },
    },
    Capability.ESTIMATES: {
        "[Estimates](waiting.md#the-estimate), promised or expected, and backfilling around "
        "them": {}
    },
    Capability.PRIORITY: {
        "`priority`": {Mcad: "passed on as `spec.priority`", Kueue: "it has priority classes"}
    },
    Capability.FAIR_SHARE: {"[Fair share](fair-share.md)": {Kueue: "it has its own"}},
    Capability.MODEL_QUOTA: {"[Quota by model](quotas.md#quota-by-model)": {Kueue: "use flavors"}},
    Capability.ANY_SOURCE: {
        "Starting on [a device plugin's GPU or a DRA driver's](dra.md), whichever is free first": {
            Mcad: "a server's is chosen as it joins the line",
            Kueue: "a server's is chosen as it joins the line",
        }
    },
    Capability.PLACEMENT: {"[Placement](placement.md)": {}},
    Capability.BATCH_LIMITS: {
        "[A default and a longest limit for batch work](workloads.md#time-limits)": {}
    },
    Capability.RESERVATIONS: {
        "[Reservations and maintenance](reservations.md), and an end before one for work with no "
        "time limit": {}
    },
    Capability.BUDGETS: {"[Budgets](budgets.md)": {}},
    Capability.CONFIRMATION: {
        "Admitting a server, evicting for it or adding a node only once its hub confirms": {}
    },
    Capability.PASSES_OVER: {
        "Keeping a place while others pass, [after a restart of the hub]"
        "(waiting.md#when-the-hub-restarts)": {Mcad: "only until its turn comes"}
    },
    Capability.HELD_OFFERS: {
        "[Working while you wait](waiting.md#working-while-you-wait), and its "
        '[notification](notifications.md) "It is your turn"': {}
    },
    Capability.EXTEND: {"[Extending a time limit](waiting.md#more-time)": {}},
    Capability.SPARE: {"[Spare jobs](jobs.md#spare-jobs)": {}},
    Capability.CONTROLS: {"[An admin's controls](controls.md)": {}},
    Capability.DISPATCHER: {
        "[Guarantees first](quotas.md#a-guarantee-comes-first), and [a line for a full cloud pool]"
        "(scaling.md#pools-that-are-not-declared)": {Kueue: "it has its own rules"},
        "[Scaling pools](scaling.md)": {},
        "Telling users and `doctor` that the queue is [failing or stuck]"
        "(faults.md#a-dispatcher-that-fails-or-gets-stuck)": {},
    },
}


def cell(back_end, capability, remarks):
    answer = "yes" if capability in back_end.capabilities else "no"
    return f"{answer}: {remarks[back_end]}" if back_end in remarks else answer


def page():
    rows = [
        [title, *(cell(back_end, capability, remarks) for back_end in BACK_ENDS)]
        for capability in ROWS
        for title, remarks in ROWS[capability].items()
    ]
    head = ["Feature", *(f"`{back_end.name}`" for back_end in BACK_ENDS)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))
    text = PAGE.read_text()
    return f"{text.partition(BEGIN)[0]}{BEGIN}\n{table}\n{END}{text.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(page())
