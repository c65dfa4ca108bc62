"""What the demo only pretends to have: nodes, their kubelets and GPUs, and a cloud's machines."""
