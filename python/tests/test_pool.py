"""The pool, on a server whose weights have a version and whose answers can be held back."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from support import Case, cli, eventually

import coppice
from coppice import meta

AGENT = """
import json, os, sys, urllib.request
messages = [{"role": "user", "content": sys.argv[1]}]
for _ in range(3):
    body = json.dumps({"model": "m", "messages": messages}).encode()
    reply = json.load(urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body))
    messages += [reply["choices"][0]["message"], {"role": "user", "content": "on"}]
    print(messages[-2]["content"], file=open("said", "a"), flush=True)
"""
COUNT = meta.Check("""echo "{\\"reward\\": $(grep -c 1 said), \\"lines\\": $(wc -l <said)}" """, prints_reward=True)


class Server(ThreadingHTTPServer):
    """Each character is a token. An answer is 0 or 1, and its logprob is the weights' version, negated."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Replier)
        self.version, self.requests, self.draws = 0, [], itertools.cycle("0110100")
        self.holds, self.released = lambda _: False, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass


class Replier(BaseHTTPRequestHandler):
    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        request["headers"] = self.headers
        server.requests.append(request)
        if server.holds(request):
            server.released.wait()
        text, prompt = next(server.draws), "".join(each["content"] for each in request["messages"])
        choice = {
            "message": {"role": "assistant", "content": text},
            "finish_reason": "stop",
            "token_ids": [ord(text)],
            "logprobs": {"content": [{"logprob": -server.version}]},
        }
        body = json.dumps({"choices": [choice], "prompt_token_ids": list(prompt.encode())}).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def versions(group):
    """Of each turn: its label, and the version that really made it."""
    return {(turn.weights, -row.logprobs[turn.span[0]]) for row in group.rows for turn in row.turns}


class Pools(Case):
    def setUp(self):
        super().setUp()
        self.server = Server()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        self.addCleanup(self.server.released.set)
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def pool(self, tasks=None, **options):
        agent = meta.Agent(["python3", "-c", AGENT, "{prompt}"], upstream=self.url)
        tasks = tasks or [meta.Task(".", name, COUNT, name=name) for name in ("quick", "slow")]
        return self.enterContext(meta.Pool(tasks, agent, **{"roots": 2, "siblings": 1, "seed": 1} | options))

    def hold_back_the_second_turn_of(self, task, pool):
        self.server.holds = lambda it: it["messages"][0]["content"] == task and len(it["messages"]) == 3
        tree = pool.submit(task)
        eventually(lambda: sum(map(self.server.holds, self.server.requests)) == 2)
        return tree

    def change_weights(self):
        self.server.version += 1
        self.server.holds = lambda _: False

    def test_a_group_comes_at_once_with_all_that_is_known_of_it(self):
        task = meta.Task(".", "quick", COUNT, name="quick", env={"LEVEL": "é"}, metadata={"source": {"id": 7}})
        pool = self.pool([task, meta.Task(".", "slow", COUNT, name="slow", held_out=True)], tree_header="X-Route")
        self.assertEqual((pool.tasks, pool.held_out), (["quick"], ["slow"]))
        slow = self.hold_back_the_second_turn_of("slow", pool)
        [group] = pool.sample(["quick"], settings={"temperature": 0.5})
        self.assertEqual([(row.root, row.sibling) for row in group.rows], [(1, None), (1, 1), (2, None), (2, 1)])
        for row in group.rows:
            self.assertEqual((row.tree, row.env, row.metadata), (group.tree, {"LEVEL": "é"}, {"source": {"id": 7}}))
            said = coppice.Client().revision(row.rev).show().notes[0]
            self.assertEqual((row.parts, row.check.output), ({"lines": 3}, said.output))
            self.assertEqual(row.reward, bytes(row.prompt_ids + row.completion_ids).count(b"1"))
            self.assertEqual({(it.model, it.weights, it.stop_reason) for it in row.turns}, {("m", "0", "finished")})
        seen = {
            (it["messages"][0]["content"], it["headers"]["x-route"], it.get("temperature"))
            for it in self.server.requests
        }
        self.assertEqual(seen, {("quick", group.tree, 0.5), ("slow", slow, None)})
        self.assertRaises(coppice.TimedOut, pool.get, timeout=0.01)
        self.server.released.set()
        self.assertEqual(pool.get().tree, slow)
        self.assertRaises(coppice.NotFound, pool.get)

    def test_tasks_stay_set_up_and_only_so_many(self):
        check = meta.Check("cat /tmp/drawn", prints_reward=True)
        tasks = [meta.Task(".", "go", check, name=name, setup="echo $RANDOM$RANDOM >/tmp/drawn") for name in "ab"]
        pool = self.pool(tasks, roots=1, siblings=0, warm=1)

        def drawn(task):
            reward = pool.get(pool.submit(task)).rows[0].reward
            eventually(lambda: sum(it.name.endswith(".start") for it in coppice.Client().branches()) == 1)
            return reward

        first, second, _, last = map(drawn, "aaba")
        self.assertTrue(first == second != last)

    def test_a_held_tree_goes_on_unless_the_weights_have_changed(self):
        pool = self.pool(siblings=0)
        for label, expected, requests in [(None, {("0", 0)}, 8), ("1", {("1", 1)}, 10)]:
            self.server.requests.clear()
            tree = self.hold_back_the_second_turn_of("slow", pool)
            self.assertRaisesRegex(coppice.Conflict, "would mix", pool.resume, "9")
            pool.hold()
            self.assertRaisesRegex(coppice.Conflict, "drained or held", pool.get)
            self.server.version += bool(label)
            self.server.holds = lambda _: False
            pool.resume(label)
            self.assertEqual((versions(pool.get(tree)), len(self.server.requests)), (expected, requests))

    def test_weights_are_mixed_only_if_asked_and_each_turn_says_which(self):
        pool = self.pool(mix_weights=True)
        self.hold_back_the_second_turn_of("slow", pool)
        pool.hold()
        self.change_weights()
        pool.resume("1")
        self.assertEqual(versions(pool.get()), {("0", 0), ("1", 1)})

    def test_a_drain_finishes_what_is_under_way_and_starts_no_more(self):
        pool = self.pool(ahead=1)
        trees = [self.hold_back_the_second_turn_of("slow", pool), pool.submit("quick")]
        threading.Timer(0.1, self.server.released.set).start()
        pool.drain()
        self.assertEqual(versions(pool.get(trees[0])), {("0", 0)})
        self.change_weights()
        pool.resume("1")
        self.assertEqual(versions(pool.get(trees[1])), {("1", 1)})

    def test_new_weights_under_a_new_name_wait_for_nothing(self):
        pool = self.pool()
        old = self.hold_back_the_second_turn_of("slow", pool)
        pool.resume("1", model="adapter-1")
        groups = [pool.get(pool.submit("quick"))]
        self.server.released.set()
        groups.append(pool.get(old))
        sources = [{(turn.model, turn.weights) for row in group.rows for turn in row.turns} for group in groups]
        self.assertEqual(sources, [{("adapter-1", "1")}, {("m", "0")}])

    def test_it_runs_only_so_far_ahead_of_its_reader(self):
        pool = self.pool(roots=1, siblings=0, ahead=2)
        groups = pool.sample(itertools.repeat("quick"))
        next(groups)
        eventually(lambda: len(self.server.requests) == 9)
        pool.drain()
        self.assertEqual(len(self.server.requests), 9)
        groups.close()
        pool.resume()
        self.assertRaises(coppice.NotFound, pool.get)

    def test_what_is_cancelled_or_read_long_ago_leaves_nothing(self):
        pool = self.pool(keep=1)
        tree = self.hold_back_the_second_turn_of("slow", pool)
        pool.cancel(tree)
        self.assertRaises(coppice.NotFound, pool.get, tree)
        old, new = (pool.get(pool.submit("quick")).rows[0].rev for _ in range(2))
        eventually(lambda: not any(".g" in branch.name for branch in coppice.Client().branches()))
        eventually(lambda: cli("gc") and subprocess.run(["coppice", "show", old], capture_output=True).returncode)
        pool.close()
        self.assertEqual((cli("cat", new, "said").count("\n"), cli("jobs", "--json")), (3, ""))
        self.assertEqual(coppice.Client().branches(), [])
        self.assertRaisesRegex(coppice.Conflict, "closed", pool.submit, "quick")

    def test_a_fault_is_named_and_harms_no_other_tree(self):
        tasks = [meta.Task(".", "go", COUNT, name="broken", setup="echo no way; false"), meta.Task(".", "go", COUNT)]
        pool = self.pool(tasks, job=meta.Job(retries=0))
        group = pool.get(pool.submit("broken"))
        self.assertEqual(group.rows, [])
        self.assertIn("no way", group.job.failures[0].cause)
        self.assertRaises(coppice.NotFound, pool.submit, "missing")
        self.assertRaisesRegex(coppice.Invalid, "roots", pool.submit, "2", roots=0)
        self.assertEqual(len(pool.get(pool.submit("2")).rows), 4)
        self.assertRaisesRegex(coppice.Invalid, "starts with x-", self.pool, tree_header="host")

    def test_it_warns_of_a_check_that_always_fails(self):
        pool = self.pool([meta.Task(".", "go", "python3 misspelt.py")])
        with mock.patch("coppice._wire.log.disabled", False), self.assertLogs("coppice") as logs:
            list(pool.sample(["1", "1"], roots=8, siblings=0))
        self.assertRegex("".join(logs.output), "all 16 checks so far have failed.*misspelt")

    def test_a_trainer_that_is_killed_leaves_no_run(self):
        self.server.holds = lambda _: True
        program = f"""
from coppice import meta
agent = meta.Agent(["python3", "-c", {AGENT!r}, "go"], upstream={self.url!r})
pool = meta.Pool([meta.Task(".", "go", "true")], agent, roots=1)
pool.get(pool.submit("1"))
"""
        with subprocess.Popen([sys.executable, "-c", program]) as trainer:
            eventually(lambda: self.server.requests)
            os.kill(trainer.pid, signal.SIGKILL)
        eventually(
            lambda: not coppice.Client().branches() and not list(Path(os.environ["COPPICE_HOME"]).glob("jobs/pool-*"))
        )
