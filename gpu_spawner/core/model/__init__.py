"""What decisions read and return: resources, nodes, workloads, settings and verdicts."""
