"""Repeated measurements: their medians, their spread, and the targets that they are held to."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Samples:
    title: str
    values: dict[str, list[float]] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, *values: float, at_most: float | None = None) -> None:
        """`at_most` is a target for the median."""
        self.values.setdefault(name, []).extend(values)
        if at_most is not None:
            self.targets[name] = at_most

    def show(self) -> None:
        print(f"\n{self.title:58}{'median':>9}{'least':>9}{'most':>9}{'runs':>6}  target")
        for name, values in self.values.items():
            median = statistics.median(values)
            spread = "".join(
                f"{_rounded(value):>9}" for value in (median, min(values), max(values))
            )
            verdict = ""
            if (target := self.targets.get(name)) is not None:
                verdict = f"  at most {target:g}: {'met' if median <= target else 'MISSED'}"
            print(f"  {name:56}{spread}{len(values):6}{verdict}", flush=True)


def percentile(values: list[float], which: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[which - 1]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
