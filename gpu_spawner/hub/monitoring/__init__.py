"""What the hub measures and records, for all users together."""
