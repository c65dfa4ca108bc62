"""The record of GPU runs, and reports on it."""
