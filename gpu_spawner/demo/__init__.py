"""A real control plane and hub on one machine. The tests use them too."""
