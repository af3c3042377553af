"""A supervisor of some services, which keeps their state only in its memory. When one is restarted, the next one fails.

It reads a line from each connection to port 7000: `status`, `restart NAME` or `score`.
"""

import json
import os
import socket

services, faults, mended = os.environ["SERVICES"].split(), os.environ["FAULTS"].split(), 0
server = socket.create_server(("127.0.0.1", 7000))
if os.fork():
    raise SystemExit
while True:
    with server.accept()[0] as connection:
        command, down = connection.recv(999).decode(), faults[mended : mended + 1]
        if command == "status":
            connection.sendall("\n".join(f"{'ERROR' if it in down else 'OK'} {it}" for it in services).encode())
        elif command == "score":
            connection.sendall(json.dumps({"reward": mended / len(faults), "mended": mended}).encode())
        elif down and command == f"restart {down[0]}":
            mended += 1
