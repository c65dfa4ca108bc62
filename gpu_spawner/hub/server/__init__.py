"""The life of a server, from its start to its stop, and what its user is told of it."""
