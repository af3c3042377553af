import asyncio
import functools
import http.client
import io
import json
import os
import select
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import e2b
from e2b import ALL_TRAFFIC, AsyncSandbox, PtySize, Sandbox, SandboxQuery, Template
from e2b_server import DEBIAN, Served
from support import cli, eventually, write

import coppice

# An ordinary user has no subordinate ids in the namespace that this runs in.
HAS_ONE_USER = os.getuid() != 0


def ask(method, path, body=None, host=None, **headers):
    connection = http.client.HTTPConnection(os.environ["E2B_API_URL"].removeprefix("http://"))
    named = {name.replace("_", "-"): value for name, value in headers.items()} | ({"host": host} if host else {})
    connection.request(method, path, body, named)
    with connection.getresponse() as response:
        return response.status, response.read(), connection.close()


class OnTheHost(Served):
    def test_commands(self):
        box = Sandbox.create(envs={"A": "1", "B": "1"})
        done = box.commands.run("echo $A$B $PWD $HOME $E2B_SANDBOX_ID; echo é >&2", envs={"B": "2"})
        self.assertEqual((done.stdout, done.stderr), (f"12 /home/user /home/user {box.sandbox_id}\n", "é\n"))
        self.assertEqual(box.commands.run("pwd", cwd="/tmp").stdout, "/tmp\n")
        for error, words, command, options in [
            (e2b.CommandExitException, "code 3", "exit 3", {}),
            (e2b.TimeoutException, "", "sleep 600", {"timeout": 0.3}),
            (e2b.InvalidArgumentException, "/absent", "true", {"cwd": "/absent"}),
            (e2b.SandboxException, "--image", "true", {"user": "nobody"}),
        ]:
            with self.assertRaisesRegex(error, words):
                box.commands.run(command, **options)
        eventually(lambda: not box.commands.list())

        cat, sleeper = (box.commands.run(each, background=True, stdin=True) for each in ("cat", "sleep 600"))
        cat.disconnect()
        self.assertEqual([each.pid for each in box.commands.list()], [cat.pid, sleeper.pid])
        again = box.commands.connect(cat.pid)
        box.commands.send_stdin(cat.pid, "one ")
        box.commands.stream_input(cat.pid, [b"two ", b"three"])
        box.commands.close_stdin(cat.pid)
        self.assertEqual(
            (again.wait().stdout, sleeper.kill(), box.commands.kill(cat.pid)), ("one two three", True, False)
        )
        self.assertRaises(e2b.NotFoundException, box.commands.connect, 999999)

        terminal, shown = box.pty.create(PtySize(rows=10, cols=50)), []
        box.pty.resize(terminal.pid, PtySize(rows=20, cols=60))
        box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        terminal.wait(on_pty=shown.append)
        self.assertIn(b"20 60", b"".join(shown))

    def test_files(self):
        files, large = Sandbox.create().files, os.urandom(9_000_000)
        self.assertEqual(files.write("a/é f", "text", metadata={"k": "v"}).path, "/home/user/a/é f")
        files.write_files([{"path": "a/b/one", "data": large}, {"path": "/tmp/two", "data": ""}])
        files.write("~/packed", io.BytesIO(large), gzip=True)
        self.assertTrue(
            files.read("a/b/one", format="bytes") == large == b"".join(files.read("packed", format="stream"))
        )
        info = files.get_info("a/é f")
        facts = info.size, info.mode, info.permissions, info.owner, info.metadata, files.read("/tmp/two")
        self.assertEqual(facts, (4, 0o644, "-rw-r--r--", "user", {"k": "v"}, ""))
        self.assertEqual([each.name for each in files.list("a", depth=2)], ["b", "one", "é f"])
        watch = files.watch_dir("a", recursive=True)
        self.assertEqual([files.make_dir("a/c"), files.make_dir("a/c")], [True, False])
        self.assertEqual(files.rename("a/é f", "a/c/moved").name, "moved")
        files.remove("a/b")
        seen = set()
        expected = {("c", "create"), ("é f", "rename"), ("c/moved", "create"), ("b", "remove")}
        eventually(lambda: seen.update((it.name, it.type.value) for it in watch.get_new_events()) or expected <= seen)
        watch.stop()
        for call in files.read, files.list, files.watch_dir, lambda path: files.rename(path, "x"):
            self.assertRaises(e2b.FileNotFoundException, call, "absent")
        self.assertRaises(e2b.InvalidArgumentException, files.read, "a")

    def test_a_fork_a_snapshot_and_a_pause_keep_the_processes(self):
        box = Sandbox.create(metadata={"a b": "c&d"})
        counter = box.commands.run("while read -r; do echo $((++n)) >count; done", background=True, stdin=True)

        def count(of):
            before = of.commands.run("cat count || true").stdout
            of.commands.send_stdin(counter.pid, "\n")
            eventually(lambda: of.commands.run("cat count || true").stdout not in ("", before))
            return int(of.files.read("count"))

        self.assertEqual(count(box), 1)
        box.commands.run("touch unstepped; sleep 600", background=True)
        eventually(lambda: box.files.exists("unstepped"))
        forks, snapshot = box.fork(count=2), box.create_snapshot()
        self.assertEqual(
            [(len(each.commands.list()), each.files.exists("unstepped")) for each in forks], [(2, True)] * 2
        )
        self.assertEqual([box.pause(), box.pause(), box.is_running()], [True, False, False])
        self.assertRaises(e2b.TimeoutException, box.commands.run, "true")
        self.restart()
        copies = [Sandbox.connect(each.sandbox_id) for each in (box, *forks)] + [Sandbox.create(snapshot.snapshot_id)]
        self.assertEqual([(count(each), each.sandbox_id.isalnum()) for each in copies], [(2, True)] * 4)
        pages = Sandbox.list(SandboxQuery(metadata={"a b": "c&d"}), limit=2)
        self.assertEqual([len(pages.next_items()), len(pages.next_items()), pages.has_next], [2, 1, False])
        self.assertEqual(Sandbox.list_snapshots().next_items(), [snapshot])
        self.assertEqual([Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)], [True, False])
        copies[1].pause(mode="filesystem")
        self.assertEqual((copies[1].connect().commands.list(), copies[1].files.read("count")), ([], "2\n"))

    def test_a_sandbox_is_a_branch_until_its_time_is_up(self):
        box = Sandbox.create()
        box.files.write("kept", "yes")
        step = coppice.branch(box.sandbox_id).status().step
        box.commands.run("rm kept")
        self.assertIn("$ rm kept", cli("log", box.sandbox_id))
        cli("rollback", box.sandbox_id, f"{box.sandbox_id}@{step}")
        self.assertEqual(box.files.read("kept"), "yes")
        sleeper = Sandbox.create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
        waiting = box.commands.run("sleep 600", background=True)
        box.set_timeout(1)
        self.assertRaisesRegex(e2b.TimeoutException, "reached its end of life", waiting.wait)
        self.assertEqual((box.is_running(), box.kill()), (False, False))
        eventually(lambda: sleeper.get_info().state == "paused")
        self.assertEqual(sleeper.commands.run("echo back").stdout, "back\n")
        cli("discard", sleeper.sandbox_id)
        self.assertRaises(e2b.NotFoundException, sleeper.get_info)

    def test_network_rules_and_ports(self):
        with socket.create_server(("127.0.0.1", 0)) as outside:
            host = f"127.0.0.1:{outside.getsockname()[1]}"
            with self.assertRaisesRegex(e2b.SandboxException, f"--allow-host {host}"):
                Sandbox.create(network={"allow_out": [host]})
            self.restart("--allow-host", host, "--allow-host", "other.test")

            def reaches(box):
                box.commands.run(f"read -r -t 2 </dev/tcp/{host.replace(':', '/')} || :")
                return bool(select.select([outside], [], [], 0)[0] and self.enterContext(outside.accept()[0]))

            only_other = {"allow_out": ["other.test"], "deny_out": [ALL_TRAFFIC]}
            boxes = [Sandbox.create(**each) for each in ({}, {"allow_internet_access": False}, {"network": only_other})]
            self.assertEqual([reaches(each) for each in boxes], [True, False, False])
            boxes[0].update_network({"allow_internet_access": False})
            boxes[1].update_network({"allow_out": [host], "deny_out": [ALL_TRAFFIC]})
            self.assertEqual([reaches(each) for each in boxes], [False, True, False])

        box = Sandbox.create(network={"allow_public_traffic": False})
        box.files.write("page", "served")
        token, name = {"e2b_traffic_access_token": box.traffic_access_token}, box.get_host(8000)
        self.assertIn(b"port is not open", ask("GET", "/page", host=name, **token)[1])
        box.commands.run("python3 -m http.server -b 127.0.0.1 8000", background=True)
        eventually(lambda: ask("GET", "/page", host=name, **token)[1] == b"served")
        guessed = f"8000-{box.sandbox_id}.{'0' * 32}.localhost"
        self.assertEqual([ask("GET", "/page", host=name)[0], ask("GET", "/", host=guessed, **token)[0]], [403, 502])

    def test_each_route_needs_its_key_and_none_pretends(self):
        mine, box, other = coppice.new("mine"), Sandbox.create(), Sandbox.create()
        key, named = {"x_api_key": os.environ["E2B_API_KEY"]}, {"e2b_sandbox_id": box.sandbox_id}
        for status, method, path, headers in [
            (401, "GET", "/v2/sandboxes", {}),
            (401, "GET", "/nothing", {"x_api_key": "e2b_00"}),
            (403, "GET", "/v2/sandboxes", key | {"host": "rebound.test"}),
            (404, "DELETE", "/sandboxes/mine", key),
            (404, "POST", "/sandboxes/mine/fork", key),
            (401, "GET", "/health", named),
            (401, "GET", "/files?path=/etc/passwd&signature=v1_x", named),
            (401, "POST", "/process.Process/List", named | {"x_access_token": other._envd_access_token}),
            (502, "GET", "/health", {"e2b_sandbox_id": "mine", "x_access_token": box._envd_access_token}),
            (401, "PUT", "/uploads/ab", key),
            (501, "GET", "/volumes", key),
        ]:
            found, body, _ = ask(method, path, **headers)
            self.assertEqual((found, json.loads(body)["code"]), (status, status), path)
        for words, call in [
            ("metrics", box.get_metrics),
            ("maskRequestHost", lambda: Sandbox.create(network={"mask_request_host": "a"})),
            ("denying just", lambda: Sandbox.create(network={"deny_out": ["192.0.2.1"]})),
            ("not found", lambda: Sandbox.create(mine.name)),
        ]:
            self.assertRaisesRegex(e2b.SandboxException, words, call)
        urllib.request.urlopen(box.upload_url("signed"), b"data").close()
        self.assertEqual(
            urllib.request.urlopen(box.download_url("signed", use_signature_expiration=60)).read(), b"data"
        )
        for url in box.download_url("signed", use_signature_expiration=-9), box.upload_url("signed"):
            self.assertEqual(ask("GET", url.removeprefix(os.environ["E2B_API_URL"]))[0], 401)

    def test_a_client_that_vanishes_sends_garbage_or_stops_reading_harms_no_other(self):
        box, port = Sandbox.create(), int(os.environ["E2B_API_URL"].rpartition(":")[2])
        box.files.write("file", "old")
        named = f"host: localhost\r\ne2b-sandbox-id: {box.sandbox_id}\r\nx-access-token: {box._envd_access_token}\r\n"

        def begin(path, body, length=None):
            client = self.enterContext(socket.create_connection(("127.0.0.1", port)))
            head = f"POST {path} HTTP/1.1\r\n{named}content-type: application/connect+json\r\n"
            client.sendall(f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body)
            return client

        flood = json.dumps({"process": {"cmd": "yes"}}).encode()
        begin("/process.Process/Start", b"\0" + len(flood).to_bytes(4) + flood)
        begin("/files?path=stalled", b"part", 1000)
        vanishing = begin("/files?path=file", bytes(1 << 20), 2 << 20)
        time.sleep(0.2)
        vanishing.close()
        for body in b"", b"\0\xff\xff\xff\xff", b"\0\0\0\0\3{{{", os.urandom(999):
            with http.client.HTTPResponse(begin("/process.Process/Start", body)) as response:
                response.begin()
                self.assertIn(b"invalid_argument", response.read())
        self.enterContext(socket.create_connection(("127.0.0.1", port))).sendall(b"\xff\0garbage")
        self.enterContext(socket.create_connection(("127.0.0.1", port))).sendall(b"GET / HT")
        self.assertEqual((box.commands.run("cat file; ls").stdout, len(box.fork())), ("oldfile\n", 1))

    def test_many_at_once_and_asyncio(self):
        async def use(number):
            async with await AsyncSandbox.create() as box:
                changes = asyncio.Queue()
                await box.files.watch_dir(".", changes.put_nowait, include_entry=True)
                await box.files.write("n", str(number))
                return (await box.commands.run("cat n")).stdout, (await changes.get()).entry.name

        async def use_all():
            return await asyncio.gather(*map(use, range(12)))

        self.assertEqual(asyncio.run(use_all()), [(str(number), "n") for number in range(12)])
        with ThreadPoolExecutor(2) as pool:
            same = pool.map(lambda _: Sandbox.create(idempotency_key="once").sandbox_id, range(2))
        self.assertEqual((len(set(same)), len(coppice.Client().branches())), (1, 2))

    def test_the_javascript_sdk(self):
        script = Path(__file__).parents[2] / "programs/e2b.cjs"
        self.restart("--image", DEBIAN)
        settings = os.environ | {"NODE_PATH": f"{os.environ['TOOLS']}/sandboxes/node_modules"}
        done = subprocess.run(["node", script], env=settings, capture_output=True, text=True)
        self.assertEqual((done.stdout, done.returncode), ("all is well\n", 0), done.stderr)


class OnAnImage(Served):
    options = "--image", DEBIAN

    def test_it_has_e2bs_user_and_root(self):
        box = Sandbox.create()
        self.assertEqual(box.commands.run("echo $(whoami) ~").stdout, "user /home/user\n")
        box.files.write("/etc/new/file", "")
        owners = box.commands.run("stat -c %U /etc /etc/new /etc/new/file").stdout.split()
        self.assertEqual(owners, ["user" if HAS_ONE_USER else "root", "user", "user"])
        watch, seen = box.files.watch_dir(".", include_entry=True), []
        box.files.write("a", "x")
        eventually(lambda: seen.extend(watch.get_new_events()) or seen and seen[-1].type.value == "write")
        self.assertEqual(
            [(it.type.value, it.entry.name) for it in seen], [(it, "a") for it in ("create", "chmod", "write")]
        )
        if HAS_ONE_USER:
            for call in box.commands.run, box.files.make_dir, functools.partial(box.files.write, data=""):
                self.assertRaisesRegex(e2b.SandboxException, "--user root", call, "true", user="root")
            self.assertFalse(box.files.exists("/root/true", user="root"))
            self.restart("--user", "root")
            box = Sandbox.create()
        else:
            self.assertRaises(e2b.AuthenticationException, box.commands.run, "true", user="bob")
        self.assertEqual(box.commands.run("echo $(whoami) ~", user="root").stdout, "root /root\n")
        made = box.files.get_info(box.files.write("../root/new", "", user="root").path)
        self.assertEqual((made.path, made.mode, made.owner), ("/root/new", 0o644, "root"))

    def test_a_gate_and_a_review_hold(self):
        self.restart("--gate", "! grep -q FORBID", "--review", """! grep -q '["/]bad"' """)
        box = Sandbox.create()
        cat = box.commands.run("cat", background=True, stdin=True)
        self.assertRaisesRegex(e2b.SandboxException, "refused by gate", box.files.write, "FORBID", "")
        box.commands.run("true")
        self.assertRaisesRegex(e2b.SandboxException, "refused by review", box.commands.run, "touch bad")
        self.assertFalse(box.files.exists("bad"))
        box.commands.close_stdin(cat.pid)
        self.assertEqual(cat.wait().exit_code, 0)
        steps = Template().from_base_image().run_cmd("echo FORBID")
        self.assertRaisesRegex(e2b.BuildException, "no gate or review sees", Template.build, steps, "ungated")

    def test_a_template_is_built_with_its_start_command_running(self):
        write("site/it's a $page", "built")
        write("tool", "#!/bin/sh\necho $GREETING")
        steps = Template(file_context_path=".").from_base_image().copy("site", "site").copy("tool", "/opt/", mode=0o755)
        steps = steps.set_envs({"GREETING": 'say "hi"', "PATH": "/opt:$PATH"}).run_cmd(
            "tool >/said\nid -u >>/said", user="root"
        )
        ready = "bash -c ': </dev/tcp/127.0.0.1/8000'"
        built = Template.build(steps.set_workdir("site").set_start_cmd("python3 -m http.server", ready), "web:v1")
        self.assertEqual((Template.exists("web"), Template.exists("other")), (True, False))
        self.assertRaisesRegex(e2b.SandboxException, "tag 'default'", Sandbox.create, "web")
        self.assertEqual(Template.assign_tags("web:v1", "default").build_id, built.build_id)
        box = Sandbox.create("web")
        self.assertEqual(box.commands.run("cat /said; pwd").stdout, 'say "hi"\n0\n/home/user/site\n')
        self.assertEqual(ask("GET", "/it's%20a%20$page", host=box.get_host(8000))[1], b"built")

        os.symlink("/absent", "site/link")
        more = Template(file_context_path=".").from_template("web").copy("site/l*", "links", resolve_symlinks=False)
        Template.build(more.run_cmd("cp /said more; ls links >>more; readlink links/link >>more"), "derived")
        self.assertEqual(Sandbox.create("derived").files.read("site/more"), 'say "hi"\n0\nlink\n/absent\n')
        images, key = cli("images"), os.environ["E2B_API_KEY"]
        self.assertEqual(ask("DELETE", "/templates/derived", x_api_key=key)[0], 204)
        self.assertEqual(len(cli("images").splitlines()), len(images.splitlines()) - 1)
        self.assertRaisesRegex(Exception, "the server's own", Template.remove_tags, "base", "default")
        for words, broken in [
            ("status 4\nno luck", Template().from_base_image().run_cmd("echo no luck; exit 4")),
            ("status 5\ncrashed", Template().from_base_image().set_start_cmd("echo crashed; exit 5", "false")),
            ("invalid username: 'bob'$", Template().from_base_image().run_cmd("true", user="bob")),
            ("a path of the host's", Template().from_image(DEBIAN)),
        ]:
            self.assertRaisesRegex(e2b.BuildException, words, Template.build, broken, "broken")

    def test_harbors_e2b_environment(self):
        if HAS_ONE_USER:
            self.restart("--user", "root")
        write("task/task.toml", "")
        write("task/instruction.md", "Answer, and leave a server running.")
        write("task/environment/seed", "seed")
        write("task/environment/Dockerfile", "FROM e2bdev/base\nWORKDIR /app\nCOPY seed .\nENV KEPT=yes")
        write("task/solution/solve.sh", "#!/bin/bash\ncp seed answer; sleep 600 &>/dev/null & echo $! >pid")
        test = '[[ $(cat /app/answer)$KEPT = seedyes ]] && kill -0 "$(cat /app/pid)"'
        write("task/tests/test.sh", f"#!/bin/bash\n{test}\necho $(($? == 0)) >/logs/verifier/reward.txt")
        line = "harbor run --path task --agent oracle --env e2b --jobs-dir jobs --job-name one --yes --quiet"
        settings = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HARBOR_TELEMETRY": "0"}
        done = subprocess.run(line.split(), env=settings, capture_output=True, text=True)
        [result] = [json.loads(path.read_text()) for path in Path("jobs/one").glob("task__*/result.json")]
        self.assertIsNone(result["exception_info"], done.stdout + done.stderr)
        self.assertEqual(result["verifier_result"]["rewards"], {"reward": 1})
