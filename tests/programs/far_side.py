"""Servers for a test's own network: a name server that writes each question to `~/questions`, and TCP servers.

Each of those says its address and port, and then echoes. It resets a connection at `reset`, and closes one after `bye`
or a GET.
"""

import socket
import struct
import threading
from pathlib import Path

NAMES = {"a.wild.test": "192.0.2.7", "b.wild.test": "192.0.2.8", "short.corp.test": "192.0.2.8"}


def answer(server):
    while True:
        query, client = server.recvfrom(512)
        labels, end = [], 12
        while query[end]:
            labels.append(query[end + 1 : end + 1 + query[end]].decode())
            end += 1 + query[end]
        name, question = ".".join(labels), query[12 : end + 5]
        with (Path.home() / "questions").open("a") as questions:
            print(name, file=questions)
        record = b""
        if name in NAMES and question[-4:-2] == b"\0\1":
            record = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(NAMES[name])
        flags = 0x8180 if name in NAMES else 0x8183
        server.sendto(query[:2] + struct.pack(">5H", flags, 1, bool(record), 0, 0) + question + record, client)


def echo(client):
    with client:
        client.sendall("{}:{}\n".format(*client.getsockname()).encode())
        while data := client.recv(1 << 20):
            if data == b"reset\n":
                return client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.sendall(data)
            if data.startswith((b"bye\n", b"GET ")):
                return


def accept(server):
    while True:
        threading.Thread(target=echo, args=[server.accept()[0]]).start()


names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("192.0.2.53", 53))
for port in 7000, 7001:
    for address, family in ("0.0.0.0", socket.AF_INET), ("::", socket.AF_INET6):
        server = socket.create_server((address, port), family=family, backlog=1000)
        threading.Thread(target=accept, args=[server]).start()
(Path.home() / "questions").touch()
answer(names)
