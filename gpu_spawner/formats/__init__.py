"""Kubernetes objects, our ConfigMaps and people's files, to core's records and back."""
