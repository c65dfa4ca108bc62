"""The range of each number that a tenant can write."""

from gpu_spawner.formats.kind import FormatError

# Kubernetes keeps counts, priorities and seconds in 32 bits. As a time, this is 68 years.
MAX_INT = 2**31 - 1
MIN_INT = -(2**31)
MAX_REPLICAS = 10_000
MAX_CONTAINERS = 100


def bounded(number: int, where: str, least: int = 0, most: int = MAX_INT) -> int:
    if not least <= number <= most:
        # Python refuses to print a number of some thousands of digits.
        shown = number if number.bit_length() <= 64 else "the number"
        raise FormatError(f"{where}: {shown} is out of range. Write {least} to {most}.")
    return number


def replicas(count: int, where: str) -> int:
    return bounded(count, where, most=MAX_REPLICAS)


def clamped(number: float, least: int = 0, most: int = MAX_INT) -> int:
    """For a number that it is too late to refuse."""
    return int(max(least, min(most, number)))
