"""The ways in which the hub says no to a user."""

from tornado.web import HTTPError

# Labels of the metric `gpu_spawner_refusals`, beside the outcomes.
TIMED_OUT = "timed-out"
OTHER = "other"


class Refusal(HTTPError):
    """A spawn that cannot go on, with a message for its user.

    Its status is 400, so that the hub does not count it as a failure of its own.
    """

    def __init__(self, message: str, outcome: str = OTHER) -> None:
        super().__init__(400, "%s", message)
        self.jupyterhub_message = message
        self.outcome = outcome

    def __str__(self) -> str:
        return self.jupyterhub_message


class Declined(Exception):
    """A button's action cannot be carried out now. The message tells its user why not."""
