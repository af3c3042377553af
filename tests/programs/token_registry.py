"""Fronts the registry on port 5000 as a hosted one would, with a token service and a bad line. It logs to `seen`."""

import base64
import collections
import http.server
import json
import urllib.parse
import urllib.request
from pathlib import Path

tries: collections.Counter[str] = collections.Counter()


class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def note(self, line):
        with open("seen", "a") as seen:
            print(line, file=seen)

    def grant(self, fields, proof, right):
        tries["token"] += 1
        if tries["token"] == 1 or Path("down").exists():
            return self.reply(503)
        self.note(proof)
        if proof != right or (fields["service"], fields["scope"]) != (["test"], ["repository:task:pull"]):
            return self.reply(401)
        self.reply(200, json.dumps({"access_token" if self.command == "POST" else "token": "granted"}).encode())

    def do_POST(self):
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.grant(form, f"{form['grant_type'][0]} {form['refresh_token'][0]}", "refresh_token identity")

    def do_GET(self):
        url, authorization = urllib.parse.urlsplit(self.path), self.headers.get("Authorization", "")
        if url.path == "/token":
            pair = base64.b64decode(authorization.removeprefix("Basic ")).decode()
            return self.grant(urllib.parse.parse_qs(url.query), pair or "nobody", "me:right")
        if authorization != "Bearer granted":
            return self.reply(401, WWW_Authenticate='Bearer realm="http://127.0.0.1:5001/token",service="test"')
        tries[self.path] += 1
        if tries[self.path] == 1:
            return self.reply(429, Retry_After=0)
        # The third try starts over, as it does on a server that knows no ranges.
        names = ["Accept"] if tries[self.path] == 3 else ["Accept", "Range"]
        headers = {name: self.headers[name] for name in names if name in self.headers}
        with urllib.request.urlopen(urllib.request.Request("http://127.0.0.1:5000" + self.path, None, headers)) as real:
            body = real.read()
        if real.status == 206:
            self.note("resumed")
        is_cut = len(body) > 100_000 and tries[self.path] < 5
        self.reply(real.status, body[: len(body) * tries[self.path] // 6] if is_cut else body, len(body))


http.server.HTTPServer(("127.0.0.1", 5001), Handler).serve_forever()
