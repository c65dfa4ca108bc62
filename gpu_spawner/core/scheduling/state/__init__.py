"""What a pass starts from: a snapshot of the cluster, and the sums that are kept for it."""
