"""What pages and commands ask of the scheduler. No answer here changes anything."""
