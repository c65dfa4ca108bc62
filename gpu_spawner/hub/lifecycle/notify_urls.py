"""The setting `notify_urls`: where a user's notifications go."""

import re
from typing import Any
from urllib.parse import quote, unquote

from jupyterhub.utils import maybe_future

from gpu_spawner.hub.base import SpawnerBase

_FIELD = "{username}"
# Escaping is not enough, as Apprise unescapes a value before it splits it into recipients.
_WORDS = r"\w[\w-]*(?:[.+'][\w-]+)*"
_PLAIN = re.compile(_WORDS)
_ADDRESS = re.compile(f"{_WORDS}@{_WORDS}")
_WHOLE_VALUE = re.compile(r"(?<=[/=,])\{username\}(?=$|[/?&,])")
_SCHEME_AND_HOST = re.compile(r"(?P<scheme>[^:/]*)://(?:[^/?]*@)?(?P<host>[^/?]*)")


def listed(value: Any) -> list[str]:
    urls = [value] if isinstance(value, str) else list(value or ())
    return [url.strip() for url in urls if url and url.strip()]


def _check(template: str) -> None:
    """Raise ValueError if a user's name could decide where this URL leads.

    No message repeats the URL, which may hold a password.
    """
    if not (start := _SCHEME_AND_HOST.match(template)):
        raise ValueError("It is not a URL. Write one such as mailto://smtp.example.org?to=...")
    if unknown := re.search(r"\{[^{}]*\}", template.replace(_FIELD, "")):
        raise ValueError(f"It has the field {unknown[0]}, but the only one is {_FIELD}.")
    if _FIELD in start["scheme"] + start["host"]:
        raise ValueError(
            f"It has {_FIELD} in its host, where a name could send a message anywhere. Move that "
            f"to the path or the query, or use a callable."
        )


def _takes(template: str, name: str) -> bool:
    if _FIELD not in template or _PLAIN.fullmatch(name):
        return True
    return bool(_ADDRESS.fullmatch(name)) and _FIELD not in _WHOLE_VALUE.sub("", template)


def samples(template: str) -> list[str]:
    """The URLs that a template gives for each kind of name. Raises ValueError for a bad one."""
    return [
        filled(template, name) for name in ("user", "user@example.org") if _takes(template, name)
    ]


def filled(template: str, name: str) -> str:
    """Raises ValueError if this name could change whom the URL reaches."""
    _check(template)
    if not _takes(template, name):
        raise ValueError(
            f"The name {name!r} could change whom the URL reaches. Use a callable for such users."
        )
    url = template.replace(_FIELD, quote(name, safe=""))
    if ("'" in name or not name.isascii()) and not _is_read_whole(name, url, template):
        raise ValueError(
            f"Apprise misreads the name {name!r} there, which could change whom the URL reaches. "
            f"Use a callable that gives such a user another address."
        )
    return url


def _is_read_whole(name: str, url: str, template: str) -> bool:
    """Apprise's e-mail, for one, takes o'brien@example.org for brien@example.org."""
    from apprise import Apprise

    as_read = unquote(" ".join(Apprise(url).urls()))
    return as_read.count(name) >= template.count(_FIELD)


async def of(spawner: SpawnerBase) -> list[str]:
    """The URLs for this server's user. A template that cannot take their name is left out."""
    if callable(spawner.notify_urls):
        return listed(await maybe_future(spawner.notify_urls(spawner)))
    urls = []
    for number, template in enumerate(listed(spawner.notify_urls), 1):
        try:
            urls.append(filled(template, spawner.user.name))
        except ValueError as error:
            spawner.log.warning("Skipping URL %d of GPUSpawner.notify_urls. %s", number, error)
    return urls
