"""A single-user server that starts in milliseconds. It answers any GET with its environment."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

#: The container command that runs this file.
COMMAND = [sys.executable, "-I", "-S", __file__]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = json.dumps(dict(os.environ)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    url = urlsplit(os.environ["JUPYTERHUB_SERVICE_URL"])
    # Not HTTPServer, which asks DNS for the name of its address.
    ThreadingTCPServer((url.hostname, url.port), Handler).serve_forever()
