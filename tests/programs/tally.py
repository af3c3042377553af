"""Answers each request with a token that exists only in memory, and how many requests there have been."""

import itertools
import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = secrets.token_hex()
requests = itertools.count(1)


class Tally(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{TOKEN}:{next(requests)}".encode())


ThreadingHTTPServer(("127.0.0.1", 8000), Tally).serve_forever()
