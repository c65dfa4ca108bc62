"""The verdict on one workload, and the pass down the line of them all."""
