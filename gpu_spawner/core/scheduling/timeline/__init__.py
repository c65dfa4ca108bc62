"""Room over time: what reservations and maintenance leave for work that starts now."""

from gpu_spawner.core.scheduling.timeline.timeline import Timeline

__all__ = ["Timeline"]
