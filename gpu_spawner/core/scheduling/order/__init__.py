"""The order of the line, and each workload's position in it."""
