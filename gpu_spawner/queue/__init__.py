"""The queue client. These names are public; docs/queue-client.md describes them."""

from gpu_spawner.core.messages.admins import explain
from gpu_spawner.core.model.verdict import Outcome, Verdict
from gpu_spawner.queue.client import Queue, connect
from gpu_spawner.queue.records import Progress, QueueError, Request, State, Usage

__all__ = [
    "Outcome",
    "Progress",
    "Queue",
    "QueueError",
    "Request",
    "State",
    "Usage",
    "Verdict",
    "connect",
    "explain",
]
