"""Stands in for every model of the examples. It shows the mechanisms, and says nothing of what a real model can do."""

import json
import math
import random
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

DISCOUNT = "Add discount(price) to shop.py, which takes 10% off."
TAX = "Add tax(price) to shop.py, which adds 20%."
RENAME = "Rename tea to chai in shop.py."
Json = dict[str, Any]
coin = random.Random(7)
seen: set[str] = set()


def work(task: str, told: str, turn: int) -> tuple[str | None, float]:
    """An agent's next command, and how likely that was."""
    if task.startswith("Walk"):
        chance = 0.5 if turn == 3 else 0.7
        side, chance = ("left", chance) if coin.random() < chance else ("right", 1 - chance)
        return (f"echo {side} >>path", chance) if turn < 6 else (None, 1)
    order = "".join(re.findall(r"orders/\w", task))
    commands = {
        DISCOUNT: ["cat shop.py", "echo 'def discount(price): return price * 9 / 10' >>shop.py"],
        TAX: ["cat shop.py", "echo 'def tax(price): return price * 12 / 10' >>shop.py"],
        RENAME: [
            "ls",
            "cat shop.py",
            r"sed -i 's/\btea\b/chai/g' shop.py" if "whole words" in told else "sed -i s/tea/chai/g shop.py",
            "echo 'Tea is now chai.' >NEWS",
        ],
    }.get(task, ["ls orders", f"cat {order}", f"wc -l {order}", f"sh total.sh {order} >total", "cat total"])
    return commands[turn] if turn < len(commands) else None, 1


def supervise(digest: Json) -> Json:
    hand_off = {"action": "hand_off", "worker": 2, "from": 1, "text": "You were both writing at the end of shop.py."}
    return {
        "reason": "They overlap." if digest["overlaps"] else "All is well.",
        "actions": [hand_off] * len(digest["overlaps"]),
    }


def propose(overview: Json, lookups: int) -> Json:
    """Its first idea is a bad one."""
    failed = [task["task"] for task in overview["failed"]]
    reason, new = ("Double each price", "2 * $2") if len(overview["pool"]) == 1 else ("Count the quantities", "$1 * $2")
    edit = {"path": "total.sh", "old": "$2", "new": new}
    moves: list[Json] = [
        {"action": "search", "pattern": r"total\.sh"},
        {"action": "read", "task": failed[0]},
        {"action": "file", "path": "total.sh"},
        {"action": "propose", "reason": reason, "edits": [edit], "fixes": failed[-1:], "keeps": overview["passed"]},
    ]
    return moves[lookups]


def tokens(message: Json) -> list[int]:
    """Each byte is one."""
    return list(f"{message['role']}: {message.get('content') or message.get('tool_calls')}\n".encode())


def cached(messages: list[Json]) -> int:
    """As a server's prompt cache would have it: the tokens of the longest run of first messages that it has seen."""
    starts = [json.dumps(messages[: count + 1]) for count in range(len(messages))]
    known = sum(len(tokens(message)) for message, start in zip(messages, starts, strict=True) if start in seen)
    seen.update(starts)
    return known


def answer(request: Json) -> Json:
    messages = request["messages"]
    told = [message["content"] for message in messages if message["role"] == "user"]
    turn = sum(message["role"] == "assistant" for message in messages)
    reply: Json = {"role": "assistant", "content": "Done."}
    chance = 1.0
    if "tools" not in request:
        question = json.loads(told[0])
        decision = (
            supervise(question)
            if "workers" in question
            else propose(question, turn)
            if "pool" in question
            else {"turn": 4}
        )
        reply["content"] = json.dumps(decision)
    elif (choice := work(told[0], " ".join(told), turn))[0]:
        function, chance = {"name": "bash", "arguments": json.dumps({"command": choice[0]})}, choice[1]
        reply = {"role": "assistant", "tool_calls": [{"id": f"call{turn}", "type": "function", "function": function}]}
    prompt, completion = [token for message in messages for token in tokens(message)], tokens(reply)
    usage: Json = {"prompt_tokens": len(prompt), "completion_tokens": len(completion)}
    usage["prompt_tokens_details"] = {"cached_tokens": cached(messages)}
    if not request.get("return_token_ids"):
        return {"choices": [{"message": reply}], "usage": usage}
    # As vLLM sends them. All of the doubt is in the first token.
    logprobs = {"content": [{"logprob": math.log(chance)}] + [{"logprob": 0}] * (len(completion) - 1)}
    return {
        "prompt_token_ids": prompt,
        "choices": [{"message": reply, "token_ids": completion, "logprobs": logprobs}],
        "usage": usage,
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.dumps(answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_: Any) -> None:
        """An agent that is rolled back hangs up."""


def start() -> str:
    server = Server(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
