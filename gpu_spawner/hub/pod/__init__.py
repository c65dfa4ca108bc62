"""A pod that the hub builds for a user and sends through the queue, whatever it is to run."""
