"""The queue client."""
