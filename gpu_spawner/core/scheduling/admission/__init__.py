"""Whether one workload can start now, given who holds what, and if not, why not."""
