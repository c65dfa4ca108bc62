"""Decisions. Standard library only: no I/O, no clock, and integers for amounts."""
