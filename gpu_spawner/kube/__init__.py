"""The Kubernetes API: a client, a list-and-watch cache and a Lease."""
