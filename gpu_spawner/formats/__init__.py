"""Kubernetes JSON to core records and back, one module a kind."""
