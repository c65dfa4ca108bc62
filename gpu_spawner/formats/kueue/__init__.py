"""Kueue's kinds, and what we submit to it."""
