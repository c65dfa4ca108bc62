"""A server from the start of its spawn to its stop: check, submit, wait, poll and clean up."""
