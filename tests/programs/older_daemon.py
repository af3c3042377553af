"""Holds a store as the first release's daemon does, with as many running branches as its first argument says."""

import fcntl
import http.server
import json
import os
import socketserver
import sys

home = os.environ["COPPICE_HOME"]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.path, flush=True)
        # Neither of the two requests that it answers had a field then.
        assert json.loads(self.rfile.read(int(self.headers["content-length"]))) == {}
        status = {"pid": os.getpid(), "version": "0.1.0", "store": home, "started": "2026-01-01T00:00:00Z"}
        line = json.dumps({"type": "done", "result": status | {"running_branches": int(sys.argv[1])}}) + "\n"
        self.wfile.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(line)}\r\n\r\n{line}".encode())
        if self.path == "/v1/stop":
            os.unlink(f"{home}/daemon.sock")
            os._exit(0)


os.makedirs(home, exist_ok=True)
with open(f"{home}/daemon.lock", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    socketserver.ThreadingUnixStreamServer(f"{home}/daemon.sock", Handler).serve_forever()
