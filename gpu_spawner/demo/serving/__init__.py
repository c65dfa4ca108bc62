"""Model serving on a local control plane: KServe's kinds and our webhook, but no KServe."""

from gpu_spawner.demo.serving.objects import CRDS, add_examples
from gpu_spawner.demo.serving.webhook import Webhook

__all__ = ["CRDS", "Webhook", "add_examples"]
