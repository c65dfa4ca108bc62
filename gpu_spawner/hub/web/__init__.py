"""The pages and REST routes that we add to the hub."""
