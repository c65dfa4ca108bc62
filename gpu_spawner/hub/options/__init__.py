"""From what a user may choose to a pod that has been checked against the cluster."""
