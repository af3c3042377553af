"""Like tally.py, with the token and the count inside an IPython kernel."""

from http.server import BaseHTTPRequestHandler, HTTPServer

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel()


def run(code):
    printed = []
    reply = client.execute_interactive(code, output_hook=lambda sent: printed.append(sent["content"].get("text", "")))
    assert reply["content"]["status"] == "ok", reply
    return "".join(printed)


class Tally(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = run("print(f'{token}:{next(requests)}', end='')" if self.path == "/" else "!seq 1000")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer.encode())


run("import itertools, secrets; token, requests = secrets.token_hex(), itertools.count(1)")
HTTPServer(("127.0.0.1", 8000), Tally).serve_forever()
