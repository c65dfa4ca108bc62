"""Node pools, and the plans that grow and shrink them."""
