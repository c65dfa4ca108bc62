"""A real mail server on loopback, which keeps what it is sent."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email import message_from_bytes, policy

from aiosmtpd.controller import Controller

from gpu_spawner.demo.process import LOOPBACK, free_ports


@dataclass(frozen=True)
class Mail:
    to: list[str]
    subject: str
    text: str


class Mailbox:
    def __init__(self) -> None:
        (self.port,) = free_ports(1)
        self.url = f"mailto://{LOOPBACK}:{self.port}?from=hub@example.org"
        self.received: list[Mail] = []

    def subjects(self, address: str) -> list[str]:
        return [mail.subject for mail in self.received if address in mail.to]

    async def handle_DATA(self, server, session, envelope) -> str:
        message = message_from_bytes(envelope.content, policy=policy.default)
        text = message.get_body(("plain",)).get_content().strip()
        self.received.append(Mail(envelope.rcpt_tos, message["Subject"], text))
        return "250 OK"


@contextmanager
def mail_server() -> Iterator[Mailbox]:
    mailbox = Mailbox()
    controller = Controller(mailbox, LOOPBACK, mailbox.port, server_hostname="localhost")
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()


@contextmanager
def silent_server() -> Iterator[str]:
    """The host and port of one that takes connections, and never says a word."""
    with socket.create_server((LOOPBACK, 0)) as server:
        yield f"{LOOPBACK}:{server.getsockname()[1]}"
