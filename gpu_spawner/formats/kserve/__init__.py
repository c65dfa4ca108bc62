"""KServe's kinds."""
