"""A supervisor of some services, which keeps their state only in its memory. When one is restarted, the next one fails.

It reads a line from each connection to its socket: `status`, `restart NAME` or `score`.
"""

import json
import os
import socket

services, faults, mended = os.environ["SERVICES"].split(), os.environ["FAULTS"].split(), 0
server = socket.socket(socket.AF_UNIX)
server.bind("/tmp/services")
server.listen()
if os.fork():
    raise SystemExit
while True:
    with server.accept()[0] as connection:
        command, down = connection.recv(999).decode(), faults[mended : mended + 1]
        if command == "status":
            connection.sendall(" ".join(f"{it} is {'down' if it in down else 'up'}." for it in services).encode())
        elif command == "score":
            connection.sendall(json.dumps({"reward": mended / len(faults), "mended": mended}).encode())
        elif down and command == f"restart {down[0]}":
            mended += 1
