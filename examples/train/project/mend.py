"""Shows its model the services three times, and each time restarts the first one that the model names.

With `--score` it is the task's check, and prints what the supervisor has counted.
"""

import json
import os
import re
import socket
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit


def supervisor(command: str) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("/tmp/services")
        connection.sendall(command.encode())
        return connection.recv(999).decode()


def ask(messages: list[dict[str, str]]) -> str:
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    server, body = HTTPConnection(url.netloc), json.dumps({"model": "policy", "messages": messages})
    server.request("POST", f"{url.path}/chat/completions", body, {"content-type": "application/json"})
    return str(json.load(server.getresponse())["choices"][0]["message"]["content"])


if sys.argv[1] == "--score":
    print(supervisor("score"))
    sys.exit()
messages = [{"role": "system", "content": sys.argv[1]}]
for _ in range(3):
    status = supervisor("status")
    messages.append({"role": "user", "content": f"{status} Which is down?"})
    messages.append({"role": "assistant", "content": ask(messages)})
    names = re.findall(r"(\w+) is", status)
    for name in [word for word in re.findall(r"\w+", messages[-1]["content"].lower()) if word in names][:1]:
        supervisor(f"restart {name}")
