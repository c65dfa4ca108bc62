"""Secrets."""

from gpu_spawner.formats.kind import Resource

SECRETS = Resource("v1", "Secret", "secrets")
