"""A shop whose orders exist only in this process's memory. Prices come from prices.json."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

orders: list[str] = []


def answer(action: str, *arguments: str) -> str:
    if action == "order":
        orders.append(arguments[0])
    elif action == "rename":
        orders[:] = [arguments[1] if item == arguments[0] else item for item in orders]
    prices = json.loads(Path("prices.json").read_text())
    if unknown := sorted(set(orders) - set(prices)):
        return f"no price for {', '.join(unknown)}"
    return f"{len(orders)} orders worth {sum(prices[item] for item in orders)}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer(*self.path.split("/")[1:]).encode() + b"\n")


ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
