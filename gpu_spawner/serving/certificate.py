"""The webhook's TLS certificate, reloaded whenever its files change."""

import asyncio
import logging
import ssl
from pathlib import Path

log = logging.getLogger(__name__)


class Certificate:
    """Each new connection gets the last pair that could be loaded."""

    def __init__(self, cert: Path, key: Path) -> None:
        self._files = cert, key
        self._tried = self._content()
        self.context = self._current = self._load()
        # Loading over the old pair would leave it in use if the new key is of another type.
        self.context.sni_callback = self._use_current

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current

    def _content(self) -> bytes:
        try:
            return b"".join(file.read_bytes() for file in self._files)
        except OSError:
            return b""

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # With no password given, OpenSSL would wait for one on the terminal.
        context.load_cert_chain(*self._files, password="")
        log.info("Loaded the certificate %s", self._files[0])
        return context

    async def keep_current(self) -> None:
        while True:
            await asyncio.sleep(1)
            if (content := self._content()) != self._tried:
                self._tried = content
                try:
                    self._current = self._load()
                except OSError as error:
                    log.warning("Keeping the old certificate. The new one is unusable: %s", error)
