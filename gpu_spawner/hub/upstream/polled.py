"""Keeping a route that every open tab polls out of the hub's log."""

from tornado.web import RequestHandler


class Polled(RequestHandler):
    """The hub logs every request to its API, and has no setting to leave one route out."""

    def _log(self) -> None:
        if self.get_status() >= 400:
            super()._log()
