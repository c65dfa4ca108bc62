"""Sentences for notebook users about which GPU they ask for, for how long, and which they got."""

from collections.abc import Sequence

from gpu_spawner.core.messages.phrases import duration, gpu_memory, ordinal, rough_duration
from gpu_spawner.core.model.gpus import GpuModel, GpuNeed
from gpu_spawner.core.model.verdict import Outcome

TOO_SMALL = "too little memory"


def memory_of(model: GpuModel) -> str:
    size = gpu_memory(model)
    return size if model.own_memory else f"{size} shared with others"


def with_memory(model: GpuModel) -> str:
    return f"{model.title} ({memory_of(model)})" if model.memory else model.title


def too_little_memory(need: GpuNeed, models: Sequence[GpuModel]) -> str:
    """Return why no GPU has enough memory. `models` are those that would do but for that."""
    asked = f"You asked for {need.memory // 1024} GB on each GPU"
    largest = max((m for m in models if m.own_memory), key=lambda m: m.memory, default=None)
    if not (largest and largest.memory):
        which = "that you chose" if need.models else "here"
        return f"{asked}, but no GPU {which} is known to have that much. Ask for any memory."
    if need.models:
        return f"{asked}, but {largest.title} has {memory_of(largest)}. Choose another model."
    return f"{asked}, but the largest here has {memory_of(largest)}. Ask for less."


def expected_wait(
    outcome: Outcome, position: int = 0, at_most: float | None = None, expected: bool = False
) -> str:
    """Return a few words about the wait, to stand beside a model."""
    if at_most is not None:
        verb = "expected" if expected else "starts"
        return f"{verb} within about {rough_duration(max(120, at_most))}"
    if outcome.waits:
        return f"you would be {ordinal(position)} in line" if position else "you would wait"
    return {
        Outcome.STARTS_NOW: "starts now",
        Outcome.OVER_QUOTA: "beyond your quota",
        Outcome.NEVER_FITS: "cannot run this",
    }.get(outcome, "")


def away(models: Sequence[str]) -> str:
    titles = " or ".join(GpuModel(name=model).title for model in models)
    return f"No {titles} can be found now. Choose another model."


def not_for_team(model: str) -> str:
    return f"Your team may not use {GpuModel(name=model).title}."


def could_start_now(seconds: int) -> str:
    return f"For {duration(seconds)} you could start now."


def given(count: int, model: GpuModel) -> str:
    return f"Your server has {count} {with_memory(model)}."
