"""The rules of background jobs: which are released to the queue, and how each run ends."""
