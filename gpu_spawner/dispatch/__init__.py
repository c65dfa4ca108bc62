"""The built-in dispatcher."""
