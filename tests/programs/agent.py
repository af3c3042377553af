"""A small agent on one connection, which it keeps alive. It ends by writing a token that it has only in memory."""

import http.client
import json
import os
import socket  # noqa: F401
import subprocess
import sys  # noqa: F401
import time  # noqa: F401
from urllib.parse import urlsplit

URL = urlsplit(os.environ["OPENAI_BASE_URL"])
TOKEN = os.urandom(8).hex()


def connect(**options):
    return http.client.HTTPConnection(URL.hostname, URL.port, **options)


CONNECTION = connect()


def user(text):
    return {"role": "user", "content": text}


def post(messages, connection=CONNECTION, headers=None, path="/chat/completions", **fields):
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]} if headers is None else headers
    connection.request("POST", URL.path + path, json.dumps({"model": "m", "messages": messages, **fields}), headers)
    return connection.getresponse()


def work(messages, **options):
    while True:
        reply = json.load(post(messages, **options))["choices"][0]["message"]
        messages.append(reply)
        for call in reply.get("tool_calls", []):
            output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
        if "tool_calls" not in reply:
            return reply["content"]


def keep(name, text):
    with open(name, "w") as file:
        file.write(text)


if __name__ == "__main__":
    print(work([user("work")]))
    keep("token", TOKEN)
