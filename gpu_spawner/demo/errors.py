"""Failures that the person running the demo can act on."""


class DemoError(Exception):
    """The demo cannot run. The message is one line that says why and what to do."""


class BadInputError(DemoError):
    """The demo cannot run with the options it was given."""
