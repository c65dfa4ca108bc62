"""Room on nodes, the GPUs that they have, and whether pods fit."""
