"""A package, so that its tests can share one control plane and end it when they are done."""
