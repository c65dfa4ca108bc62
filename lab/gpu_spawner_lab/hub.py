"""Calling the hub from inside a server, with the token that the hub gave that server."""

from __future__ import annotations

import json
import ssl
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

TOKEN = "JUPYTERHUB_API_TOKEN"
TIMEOUT = 10
_NO_SUCH_ROUTE = "This hub has no gpu-spawner, or one that is too old for this. Tell its admin."


class Failure(Exception):
    """Something cannot be done. The message tells the user why not."""


class Refused(Failure):
    """The hub has answered, and asking again would change nothing."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(Failure):
    """The hub is down or in trouble. Unless it is `harmless`, the request may have taken effect."""

    def __init__(self, message: str, harmless: bool) -> None:
        super().__init__(message)
        self.harmless = harmless


class Hub:
    """`env` has what JupyterHub tells every server that it starts."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = dict(env)
        self._user = quote(env.get("JUPYTERHUB_USER", ""), safe="")
        self.server_name = env.get("JUPYTERHUB_SERVER_NAME", "")

    def server(self, method: str, route: str, body: object = None, timeout: float = TIMEOUT) -> Any:
        """Call one of the routes that are about this server."""
        path = f"gpu/{route}/{self._user}/{quote(self.server_name, safe='')}"
        return self._call(method, path, body, timeout)

    def jobs(self, method: str, body: object = None, timeout: float = TIMEOUT, **query: str) -> Any:
        return self._call(method, f"gpus/users/{self._user}/jobs?{urlencode(query)}", body, timeout)

    def _call(self, method: str, path: str, body: object, timeout: float) -> Any:
        """This follows no redirect and uses no HTTP proxy, so only the hub sees the token."""
        env, is_connected = self._env, False
        if not all(map(env.get, (TOKEN, "JUPYTERHUB_API_URL", "JUPYTERHUB_USER"))):
            raise Failure(_without_a_token(env))
        api = urlsplit(env["JUPYTERHUB_API_URL"])
        headers = {"Authorization": f"token {env[TOKEN]}", "Content-Type": "application/json"}
        sent = None if body is None else json.dumps(body).encode()
        try:
            with closing(self._connection(api.scheme, api.netloc, timeout)) as hub:
                hub.connect()
                is_connected = True
                hub.request(method, f"{api.path.rstrip('/')}/{path}", sent, headers)
                response = hub.getresponse()
                status, answer = response.status, response.read()
            if status < 300:
                return json.loads(answer)
        except (OSError, HTTPException, ValueError) as error:
            why = getattr(error, "strerror", None) or error
            raise Unavailable(f"The hub is not answering ({why}).", not is_connected) from None
        message = _message_in(answer) or f"The hub answered {status} {response.reason}."
        if status >= 500 or status == 429:
            raise Unavailable(message, harmless=False)
        raise Refused(status, _NO_SUCH_ROUTE if status in (404, 405) else message)

    def _connection(self, scheme: str, address: str, timeout: float) -> HTTPConnection:
        """With the hub's `internal_ssl`, each side shows the other a certificate."""
        if scheme != "https":
            return HTTPConnection(address, timeout=timeout)
        env = self._env
        context = ssl.create_default_context(cafile=env.get("JUPYTERHUB_SSL_CLIENT_CA") or None)
        if certificate := env.get("JUPYTERHUB_SSL_CERTFILE"):
            context.load_cert_chain(certificate, env.get("JUPYTERHUB_SSL_KEYFILE"))
        return HTTPSConnection(address, timeout=timeout, context=context)


def _without_a_token(env: Mapping[str, str]) -> str:
    if job := env.get("GPU_JOB_ID"):
        return (
            f"This is job {job}, and a job cannot call the hub. Run this in your server. "
            "To have one job follow another, submit it there with --after."
        )
    return (
        "This works only in a server that JupyterHub has started. Run it in a terminal "
        f"or a notebook there, where {TOKEN} is set."
    )


def _message_in(answer: bytes) -> str:
    """A proxy in front of the hub may answer with a page of its own, which has no message."""
    try:
        return str(json.loads(answer)["message"])
    except (ValueError, LookupError, TypeError):
        return ""
