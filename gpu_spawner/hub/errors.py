"""The way a start says no."""

from tornado.web import HTTPError

from gpu_spawner.hub import metrics


class Refusal(HTTPError):
    """A start that cannot go on, with a message for its user. It is no fault of the hub's."""

    def __init__(self, message: str, outcome: str = metrics.OTHER) -> None:
        super().__init__(400, "%s", message)
        self.jupyterhub_message = message
        self.outcome = outcome  # for the metrics

    def __str__(self) -> str:
        return self.jupyterhub_message
