"""Sending the news in each server's account by e-mail or chat, through Apprise.

A message is recorded as sent before it is sent, and is never tried again. So a channel that is
down loses it, but no fault or restart can repeat it.
"""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from threading import Thread
from typing import Any

from gpu_spawner.core.messages import users
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.lifecycle import account, notify_urls
from gpu_spawner.hub.lifecycle.account_records import Account, News

log = logging.getLogger(__name__)

# Enough ids to outlast any news that could still be in a server's account.
_REMEMBERED = 16
_TITLES = {
    "kept": "Your wait was interrupted, and your place is kept",
    "maintenance": "Your server's machine is due for maintenance",
    "started": "Your server has started",
    "turn": "It is your turn for a GPU",
    "place": "Your place in line has changed",
    "time": "Your server's time limit has changed",
    "warning": "Your server is about to be stopped",
}

# asyncio keeps only a weak reference to a task.
_addressing: set[asyncio.Task[None]] = set()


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
    for number, template in enumerate([] if callable(setting) else notify_urls.listed(setting), 1):
        try:
            samples = notify_urls.samples(template)
        except ValueError as error:
            raise ValueError(f"Look at URL {number}. {error}") from None
        if not any(map(Apprise().add, samples)):
            raise ValueError(f"Apprise cannot use URL {number}. Compare it with Apprise's manual.")


async def send_news(spawners: Iterable[SpawnerBase]) -> None:
    """Start sending whatever these servers' users have not been sent. This waits for no channel."""
    for spawner in spawners:
        if spawner.notify_urls:
            try:
                _send_unsent(spawner, await account.of(spawner))
            except Exception:
                log.exception("Could not look for news of %s", spawner.pod_name)


def _send_unsent(spawner: SpawnerBase, found: Account) -> None:
    for news in found.news:
        if news.id not in spawner.notified:
            spawner.notified = [*spawner.notified, news.id][-_REMEMBERED:]
            spawner.save_state()
            task = asyncio.create_task(_send(spawner, _message(spawner, found, news)))
            _addressing.add(task)
            task.add_done_callback(_addressing.discard)


def _message(spawner: SpawnerBase, found: Account, news: News) -> Message:
    """It names the user, since a chat channel may be one that many people read."""
    lines = [news.message]
    if news.kind == "warning" and found.warning:
        lines.append(f"It stops at {time_of_day(found.warning.at)}.")
    elif news.kind == "turn" and found.place and found.place.turn_until:
        lines.append(f"The GPU is held for you until {time_of_day(found.place.turn_until)}.")
    elif news.kind == "place" and found.place and (at := found.place.starts_by):
        lines.append(users.starts_by(time_of_day(at, round_up=True), found.place.expected))
    elif news.kind == "time" and found.ends_at:
        lines.append(users.ends_at(time_of_day(found.ends_at)))
    server = f", server {spawner.name}" if spawner.name else ""
    lines += "", f"JupyterHub user {spawner.user.name}{server}"
    if spawner.public_hub_url:
        lines.append(f"{spawner.public_hub_url.rstrip('/')}/home")
    return Message(_TITLES[news.kind], "\n".join(lines))


async def _send(spawner: SpawnerBase, message: Message) -> None:
    user = spawner.user.name
    try:
        urls = await notify_urls.of(spawner)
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
