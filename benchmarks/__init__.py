"""Measurements against a real control plane. `make bench` runs them."""
