"""Sending the notifications in each server's status by e-mail or chat, through Apprise.

A message is recorded as sent before it is sent, and is never tried again. So a channel that is
down loses it, but no fault or restart can repeat it.
"""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from threading import Thread
from typing import Any
from urllib.parse import quote, unquote

from jupyterhub.utils import maybe_future

from gpu_spawner.core.messages import budgets, users
from gpu_spawner.core.messages.budgeting import is_nearly_spent
from gpu_spawner.core.model.budget import Balance
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.options.budgets import balances_of_server
from gpu_spawner.hub.server.status import Notification, ServerStatus, status_of

log = logging.getLogger(__name__)

_TITLES = {
    "kept": "Your wait was interrupted, and your place is kept",
    "maintenance": "Your server's machine is due for maintenance",
    "started": "Your server has started",
    "turn": "It is your turn for a GPU",
    "place": "Your place in line has changed",
    "time": "Your server's time limit has changed",
    "warning": "Your server is about to be stopped",
}


@dataclass(frozen=True, slots=True)
class Message:
    title: str
    body: str


def check(setting: Any) -> None:
    """Raise ValueError for a value of `notify_urls` with which nothing could be sent."""
    if not setting:
        return
    try:
        from apprise import Apprise
    except ImportError:
        raise ValueError("It needs Apprise. Run `pip install apprise` for the hub.") from None
    # Apprise says in its own log why a message failed. Below this level it logs whole requests.
    logging.getLogger("apprise").parent = log
    logging.getLogger("apprise").setLevel(logging.WARNING)
    for number, template in enumerate([] if callable(setting) else listed(setting), 1):
        try:
            urls = samples(template)
        except ValueError as error:
            raise ValueError(f"Look at URL {number}. {error}") from None
        if not any(map(Apprise().add, urls)):
            raise ValueError(f"Apprise cannot use URL {number}. Compare it with Apprise's manual.")


async def send(spawners: Iterable[SpawnerBase]) -> None:
    """Start sending whatever these servers' users have not been sent. This waits for no channel."""
    for spawner in spawners:
        if spawner.notify_urls:
            try:
                _send_unsent(spawner, await status_of(spawner))
                tell_of_low_budgets(spawner, await balances_of_server(spawner))
            except Exception:
                log.exception("Could not look for notifications of %s", spawner.pod_name)


def _send_unsent(spawner: SpawnerBase, status: ServerStatus) -> None:
    for one in status.notifications:
        if one.kind != "budget" and one.id not in spawner.record.notified:
            spawner.advance(spawner.record.with_notification(one.id))
            tell(spawner, _TITLES[one.kind], *_lines(status, one))


def tell_of_low_budgets(spawner: SpawnerBase, balances: Iterable[Balance]) -> None:
    """Send one message for each budget and period, however many servers and jobs its user has."""
    for one in filter(is_nearly_spent, balances):
        default: SpawnerBase = spawner.user.spawners[""]
        if default.record.low_budgets.get(one.budget.name) != one.period.start:
            default.advance(default.record.with_low_budget(one.budget.name, one.period.start))
            tell(spawner, budgets.LOW_TITLE, budgets.running_low(one))


def _lines(status: ServerStatus, notification: Notification) -> list[str]:
    lines, kind, place = [notification.message], notification.kind, status.place
    if kind == "warning" and status.warning:
        lines.append(f"It stops at {time_of_day(status.warning.at)}.")
    elif kind == "turn" and place and place.turn_until:
        lines.append(f"The GPU is held for you until {time_of_day(place.turn_until)}.")
    elif kind == "place" and place and place.starts_by:
        lines.append(users.starts_by(time_of_day(place.starts_by, round_up=True), place.expected))
    elif kind == "time" and status.ends_at:
        lines.append(users.ends_at(time_of_day(status.ends_at)))
    return lines


def tell(spawner: SpawnerBase, title: str, *lines: str) -> None:
    """Start sending a message. It names the user, since many people may read a chat channel."""
    server = f", server {spawner.name}" if spawner.name else ""
    lines += "", f"JupyterHub user {spawner.user.name}{server}"
    if spawner.public_hub_url:
        lines += (f"{spawner.public_hub_url.rstrip('/')}/home",)
    spawner.context.hub.run_in_background(_send(spawner, Message(title, "\n".join(lines))))


async def _send(spawner: SpawnerBase, message: Message) -> None:
    user = spawner.user.name
    try:
        urls = await _urls_for(spawner)
    except Exception:
        log.exception("GPUSpawner.notify_urls failed for %s", user)
        return
    for url in urls:
        post(url, message, user)


def post(url: str, message: Message, user: str) -> None:
    """Send it in the background. A pool of threads would not do: one hung channel could fill it,
    and the hub would wait for it at exit."""
    Thread(target=_deliver, args=(url, message, user), daemon=True).start()


def _deliver(url: str, message: Message, user: str) -> None:
    from apprise import Apprise, AppriseAsset, NotifyFormat

    # With either default, Apprise would hand the work to a pool of its own.
    sender = Apprise(url, asset=AppriseAsset(async_mode=False, service_timeout=0))
    # The rest of a URL may be a password or a token.
    channel = url.partition("://")[0] if "://" in url else "a malformed URL"
    if sender.notify(message.body, message.title, body_format=NotifyFormat.TEXT):
        log.info('Sent "%s" to %s by %s', message.title, user, channel)
    else:
        log.warning('Could not send "%s" to %s by %s', message.title, user, channel)


# The setting `notify_urls`, which says where a user's notifications go.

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


def _check_template(template: str) -> None:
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
    _check_template(template)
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


async def _urls_for(spawner: SpawnerBase) -> list[str]:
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
