"""Our part of the hub's spawn page."""
