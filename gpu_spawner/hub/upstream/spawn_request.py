"""Telling from the request that began a spawn where its options came from."""

from typing import Any

from jupyterhub.apihandlers.base import APIHandler


def is_replay(handler: Any) -> bool:
    """Whether the request had no options, so that the hub supplied those of the last start.

    The hub does not say so, and this repeats how its spawn handlers decide.
    """
    if handler is None:
        return False
    if isinstance(handler, APIHandler):
        body = handler.get_json_body() or {}
        return not body.get("user_options", body.keys() - {"display_name"})
    arguments = handler.request.query_arguments.keys() - {"next", "display_name", "_xsrf"}
    return bool(handler.request.method == "GET" and not arguments)
