"""Serves a trainer's own model to its agents: Chat Completions, with token ids where vLLM has them."""

import contextlib
import json
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ._wire import Json, log


@dataclass
class Completion:
    prompt_ids: list[int]
    ids: list[int]
    logprobs: list[float]
    text: str
    is_cut_off: bool
    tool_calls: Sequence[tuple[str, str]] = ()
    """Each a name, and its arguments as JSON."""


class Rejected(Exception):
    """The request is at fault."""


def messages_of(request: Json) -> list[Json]:
    """As a chat template takes them: with plain text, and with the arguments of calls parsed."""
    messages: list[Json] = json.loads(json.dumps(request["messages"]))
    for message in messages:
        content = message.get("content") or ""
        if not isinstance(content, str):
            if any(part.get("type") != "text" for part in content):
                raise Rejected("the model is given only text")
            content = "\n".join(part["text"] for part in content)
        message["content"] = content
        for call in message.get("tool_calls") or ():
            with contextlib.suppress(json.JSONDecodeError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def _response(request: Json, done: Completion) -> tuple[str, str]:
    """Its content type and its body. A stream has all of it in one chunk."""
    message: Json = {"role": "assistant", "content": done.text}
    for index, (name, arguments) in enumerate(done.tool_calls):
        function = {"name": name, "arguments": arguments}
        call = {"index": index, "id": f"call_{uuid.uuid4().hex[:16]}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    is_streamed, (asked, made) = request.get("stream"), (len(done.prompt_ids), len(done.ids))
    tokens = [
        {"token": f"token_id:{id}", "logprob": logprob, "top_logprobs": []}
        for id, logprob in zip(done.ids, done.logprobs, strict=True)
    ]
    choice = {
        "index": 0,
        "delta" if is_streamed else "message": message,
        "finish_reason": "length" if done.is_cut_off else "tool_calls" if done.tool_calls else "stop",
        "logprobs": {"content": tokens},
        "token_ids": done.ids,
    }
    body = json.dumps(
        {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if is_streamed else "chat.completion",
            "created": int(time.time()),
            "model": request.get("model"),
            "choices": [choice],
            "prompt_token_ids": done.prompt_ids,
            "usage": {"prompt_tokens": asked, "completion_tokens": made, "total_tokens": asked + made},
        }
    )
    return ("text/event-stream", f"data: {body}\n\ndata: [DONE]\n\n") if is_streamed else ("application/json", body)


class ChatServer(ThreadingHTTPServer):
    """On loopback, under a path that other users can't guess. `complete` is called on a thread for each request."""

    request_queue_size = 1024

    def __init__(self, complete: Callable[[Json], Completion]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.complete, self.root = complete, f"/{secrets.token_hex(16)}/v1"
        self.url = f"http://127.0.0.1:{self.server_port}{self.root}"
        threading.Thread(target=self.serve_forever, args=(0.05,), name="coppice-chat", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: ChatServer
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        path, served = self.path.partition("?")[0], f"{self.server.root}/chat/completions"
        if not secrets.compare_digest(path.encode(), served.encode()):
            return self._fail(404, "only Chat Completions are served here")
        try:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if request.get("n") not in (None, 1):
                raise Rejected("only one choice can be asked for")
            self._reply(200, *_response(request, self.server.complete(request)))
        except (Rejected, KeyError, TypeError, AttributeError, ValueError) as error:
            self._fail(400, str(error) if isinstance(error, Rejected) else f"malformed request: {error!r}")
        except Exception as error:
            log.warning("the model failed to answer: %r", error)
            self._fail(500, repr(error))

    def _fail(self, status: int, message: str) -> None:
        self._reply(status, "application/json", json.dumps({"error": {"message": message, "code": status}}))

    def _reply(self, status: int, kind: str, text: str) -> None:
        body = text.encode()
        # The run may have been paused or cancelled.
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
