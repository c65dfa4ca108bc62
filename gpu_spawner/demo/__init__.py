"""A real control plane and hub on one machine, with stand-ins for the rest. Tests use them too."""
