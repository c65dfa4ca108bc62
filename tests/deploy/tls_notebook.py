"""A single-user server for `internal_ssl`. It demands a client certificate, as a real one does."""

import os
import ssl
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

#: The container command that runs this file.
COMMAND = [sys.executable, "-I", "-S", __file__]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    cert, key, ca = (
        os.environ[f"JUPYTERHUB_SSL_{n}"] for n in ("CERTFILE", "KEYFILE", "CLIENT_CA")
    )
    # The stand-in kubelet mounts no volumes, so the test does.
    while not Path(cert).exists():
        time.sleep(0.02)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca)
    context.load_cert_chain(cert, key)
    context.verify_mode = ssl.CERT_REQUIRED
    # The certificate is made before the pod has an address of its own.
    port = urlsplit(os.environ["JUPYTERHUB_SERVICE_URL"]).port
    server = ThreadingTCPServer(("127.0.0.1", port), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.serve_forever()
