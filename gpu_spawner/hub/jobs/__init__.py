"""Background jobs: copies of a user's server pod that run a command and exit."""
