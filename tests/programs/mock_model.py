"""A model that has its agent append 1 to 8 to `turns`, and holds back its last answer until `enough` exists."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TURNS = 8


def next_command(done):
    if done < TURNS:
        return f"echo {done + 1} >>turns"
    Path("idle").touch()
    while not Path("enough").exists():
        time.sleep(0.02)


def chat_completion(request):
    done = sum(message["role"] == "tool" for message in request["messages"])
    arguments = {"command": next_command(done) or "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}
    call = {"id": f"call{done}", "type": "function", "function": {"name": "bash", "arguments": json.dumps(arguments)}}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": {"role": "assistant", "tool_calls": [call]}}
    return "application/json", json.dumps({"id": "reply", "model": "mock", "choices": [choice]})


def response(request):
    done = sum(item.get("type") == "function_call_output" for item in request["input"])
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "done"}]}
    if command := next_command(done):
        arguments = json.dumps({"cmd": command, "login": False, "tty": done % 2 == 0})
        item = {"type": "function_call", "call_id": f"call{done}", "name": "exec_command", "arguments": arguments}
    events = [
        {"type": "response.created", "response": {"id": "reply"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "reply"}},
    ]
    return "text/event-stream", "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        kind, body = response(request) if self.path.endswith("/responses") else chat_completion(request)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body.encode())


ThreadingHTTPServer(("127.0.0.1", 8000), Model).serve_forever()
