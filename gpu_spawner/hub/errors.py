"""The error that is raised when a spawn is refused."""

from tornado.web import HTTPError

from gpu_spawner.hub import metrics


class Refusal(HTTPError):
    """A spawn that cannot go on, with a message for its user.

    Its status is 400, so that the hub does not count it as a failure of its own.
    """

    def __init__(self, message: str, outcome: str = metrics.OTHER) -> None:
        super().__init__(400, "%s", message)
        self.jupyterhub_message = message
        self.outcome = outcome  # its label in the metric `gpu_spawner_refusals`

    def __str__(self) -> str:
        return self.jupyterhub_message
