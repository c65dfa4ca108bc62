"""What the queue client runs on: our dispatcher, MCAD or Kueue."""
