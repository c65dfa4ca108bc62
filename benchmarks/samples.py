"""Repeated measurements, and their medians and spread."""

import statistics
from collections import defaultdict

Samples = defaultdict[str, list[float]]


def show(samples: Samples) -> None:
    print(f"{'':52}{'median':>8}{'least':>8}{'most':>8}{'runs':>6}")
    for name, values in samples.items():
        spread = statistics.median(values), min(values), max(values)
        print(f"{name:52}{''.join(f'{value:8.1f}' for value in spread)}{len(values):6}")
