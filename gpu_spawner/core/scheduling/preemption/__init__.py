"""Which running work must leave so that other work can start."""
