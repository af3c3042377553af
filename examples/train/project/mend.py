"""Shows its model the services three times, and each time restarts the first one that the model names."""

import json
import os
import re
import socket
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit


def supervisor(command: str) -> str:
    with socket.socket() as connection:
        connection.connect(("127.0.0.1", 7000))
        connection.sendall(command.encode())
        return connection.recv(999).decode()


def ask(messages: list[dict[str, str]]) -> str:
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    server, body = HTTPConnection(url.netloc), json.dumps({"model": "policy", "messages": messages})
    server.request("POST", f"{url.path}/chat/completions", body, {"content-type": "application/json"})
    return str(json.load(server.getresponse())["choices"][0]["message"]["content"])


messages = [
    {"role": "system", "content": sys.argv[1]},
    # Without an example so small a model seldom names any service, and gets no reward to learn from.
    {"role": "user", "content": "OK disk\nERROR font\nOK game"},
    {"role": "assistant", "content": "font"},
]
for _ in range(3):
    status = supervisor("status")
    messages.append({"role": "user", "content": status})
    messages.append({"role": "assistant", "content": ask(messages)})
    names = status.split()[1::2]
    for name in [word for word in re.findall(r"\w+", messages[-1]["content"].lower()) if word in names][:1]:
        supervisor(f"restart {name}")
