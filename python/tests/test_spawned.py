import asyncio
import io
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from images import base, layout
from support import Case, cli, eventually, write

import coppice
from coppice import CommandIntent, Conflict, Invalid, NotFound, Refuse, StepIntent, aio

COUNTER = 'n=0; while read -r word; do n=$((n + 1)); echo "$n $word"; done; echo bye >&2; exit 3'


def until(output, words):
    seen = b""
    for _, data in output:
        seen += data
        if words in seen:
            return seen
    raise AssertionError(seen)


def replays(rev):
    cli("replay", rev, "again")
    return coppice.branch("again")


class Spawned(Case):
    def test_each_has_its_own_folder_variables_and_streams(self):
        write("sub/file", "here")
        main = coppice.new()
        main.exec("cd /; export KEPT=1")
        done = main.run("cat file; echo $A$KEPT >&2; exit 124", cwd="sub", env={"A": "it's $HOME"})
        self.assertEqual((done.stdout, done.stderr, done.status, done.timed_out), ("here", "it's $HOME\n", 124, False))
        self.assertEqual([event.type for event in done.step.events], ["spawned", "spawned_streams", "exited"])
        self.assertNotIn("s $HOME", done.step.model_dump_json() + cli("log", main.name))
        self.assertEqual(main.run(["printf", "%s", "a b;"]).stdout, "a b;")
        self.assertEqual(main.run(["cat"], input=io.BytesIO(b"\xff" * 5_000_000)).stdout_bytes, b"\xff" * 5_000_000)
        self.assertEqual(main.run("head -c1; cat >/dev/stdout </dev/null", input=b"x" * 9_000_000).stdout, "x")
        self.assertEqual(main.run("sleep 600 & cat").status, 0)
        for error, words, command, options in [
            (NotFound, "cannot run absent", ["absent"], {}),
            (Conflict, "Permission denied", ["/etc/passwd"], {}),
            (Invalid, "cannot start in .*/gone", "true", {"cwd": "gone"}),
            (Invalid, "can't name a variable", "true", {"env": {"A=B": ""}}),
            (Invalid, "only a branch on an image", "true", {"user": "root"}),
            (Conflict, "too long", "#" * 200_000, {}),
            (TypeError, "no option 'cdw'", "true", {"cdw": "."}),
        ]:
            with self.assertRaisesRegex(error, words):
                main.run(command, **options)

    def test_they_wait_for_each_other_and_for_no_exec(self):
        main = coppice.new()
        with ThreadPoolExecutor(21) as pool:
            long = pool.submit(main.exec, "touch begun; until [ -e last ]; do sleep .01; done")
            eventually(lambda: main.files.exists("begun"))
            meet = "touch at-{}; until [ $(ls at-* | wc -l) = 20 ]; do sleep .05; done; echo {}"
            done = list(pool.map(lambda n: main.run(meet.format(n, n)), range(20)))
            self.assertEqual([(each.stdout, each.step) for each in done], [(f"{n}\n", None) for n in range(20)])
            with self.assertRaisesRegex(coppice.TimedOut, "wasn't run"):
                main.exec("touch never", timeout=0.2)
            late = subprocess.run(["coppice", "exec", main.name, "--timeout", ".2", "true"], capture_output=True)
            main.files.write("last", "word")
            kinds = [event.type for event in long.result().step.events]
        self.assertEqual((late.returncode, kinds.count("exited"), kinds.count("edited")), (124, 20, 1))
        self.assertEqual(replays(main.name).exec("cat last; ls never").stdout, "word")

    def test_its_timeout_is_not_that_of_the_exec_beside_it(self):
        main = coppice.new()
        with ThreadPoolExecutor() as pool:
            long = pool.submit(main.exec, "touch begun; until [ -e last ]; do sleep .01; done")
            eventually(lambda: main.files.exists("begun"))
            beside = main.run("sleep 600", timeout=0.1)
            main.files.write("last", "")
        self.assertEqual((beside.timed_out, long.result().timed_out), (True, False))

    def test_one_is_left_and_joined_again_in_each_copy(self):
        main = coppice.new()
        counter = main.spawn(COUNTER, stdin=True, tag="counter")
        with counter.output() as output:
            counter.send("a\n")
            until(output, b"1 a\n")
        main.run("true")
        counter.send(b"b\nhalf")
        fork, stored = main.fork(), main.fork()
        deeper = fork.fork()
        cli("daemon", "stop")
        for branch in main, fork, deeper, stored:
            [copy] = branch.commands()
            self.assertEqual((copy.id, copy.pid, copy.tag), (counter.id, counter.pid, "counter"))
            copy.send(f" {branch.name}\n")
            copy.close_input()
            done = branch.command(counter).wait()
            self.assertEqual((done.stdout, done.stderr, done.status), (f"1 a\n2 b\n3 half {branch.name}\n", "bye\n", 3))
            self.assertEqual((branch.commands(), copy.kill(), done.step.id), ([], False, branch.log()[-1].id))
        main.pause()
        self.assertEqual(counter.wait().status, 3)
        replays(deeper.name)

    def test_what_its_children_print_just_after_its_exit_is_kept(self):
        self.assertEqual(coppice.new().run("exec > >(sleep 0.2; cat); echo late").stdout, "late\n")

    def test_a_replay_keeps_the_order_of_input_and_the_clients_waits(self):
        main = coppice.new()
        slow = main.spawn("while read -r line; do sleep 0.2; echo $line >>got; echo ok; done", stdin=True)
        for word in "one", "two":
            with slow.output(only_new=True) as output:
                slow.send(f"{word}\n")
                until(output, b"ok")
            self.assertIn(word, main.run("cat got").stdout)
        replays(main.name)

    def test_a_terminal_has_job_control_and_a_size(self):
        main = coppice.new()
        shell = main.spawn(["bash", "--norc"], terminal=(10, 50))
        shell.send("kept=yes; sh -c 'echo be$0; sleep 600' gun\n")
        with shell.output() as output:
            until(output, b"begun")
        copy = main.fork().command(shell.id)
        copy.resize(20, 60)
        with copy.output(only_new=True) as output:
            copy.send("\x03")
            until(output, b"^C")
        copy.send("echo $kept $TERM $(stty size); exit 7\n")
        done = copy.wait()
        self.assertTrue(done.status == 7 and "yes xterm-256color 20 60" in done.stdout, done)
        with self.assertRaisesRegex(Conflict, "Ctrl-D"):
            shell.close_input()

    def test_a_timeout_or_a_signal_ends_only_its_own_processes(self):
        main = coppice.new()
        other = main.spawn("trap 'echo told; exit 5' USR1; echo ready; while :; do sleep .01; done 2>&-")
        done = main.run("trap '' TERM; setsid sleep 601 & sleep 601", timeout=0.3)
        self.assertEqual((done.status, done.timed_out), (124, True))
        eventually(lambda: not main.run("grep -qa '60[1]' /proc/[0-9]*/cmdline").ok)
        timed = main.spawn("sleep 600", timeout=1)
        self.assertTrue(main.fork().command(timed).wait().timed_out)
        other.signal(signal.SIGUSR1)
        self.assertEqual((other.wait().stdout, other.wait().status), ("ready\ntold\n", 5))

    def test_steps_and_forks_lose_and_repeat_no_output(self):
        main = coppice.new()
        counter, forks = main.spawn("for n in $(seq 3000); do echo $n; ((n % 20)) || sleep .01; done"), []
        with ThreadPoolExecutor() as pool:
            followed = pool.submit(counter.wait)
            for _ in range(6):
                brief = [main.spawn(f"sleep .0{n}; echo {n}; exit {n}") for n in range(4)]
                forks.append((main.fork(), brief))
            # This brings the branch back in another machine.
            write("../shown/file")
            main.allow(read_only=["../shown"])
            expected = "".join(f"{n}\n" for n in range(1, 3001))
            self.assertEqual(followed.result().stdout, expected)
        for fork, brief in forks:
            self.assertEqual(fork.command(counter).wait().stdout, expected)
            done = [fork.command(each).wait() for each in brief]
            self.assertEqual([(each.stdout, each.status) for each in done], [(f"{n}\n", n) for n in range(4)])

    def test_a_client_that_stops_reading_holds_up_no_other(self):
        main = coppice.new()
        flood = main.spawn("read; head -c 100000000 /dev/zero", stdin=True)
        with flood.output() as stalled, flood.output() as reader:
            flood.send("\n")
            self.assertEqual(sum(len(data) for _, data in reader), 100_000_000)
            with self.assertRaisesRegex(Conflict, "too far behind"):
                list(stalled)
        with main.spawn("yes").output():
            self.assertTrue(main.run("true").step.complete)
            main.rollback(0)

    def test_a_rollback_ends_them_and_brings_them_back(self):
        main = coppice.new()
        cat = main.spawn("cat", stdin=True)
        step = main.run("true").step
        with cat.output() as output:
            main.rollback(0)
            with self.assertRaisesRegex(Conflict, "is gone"):
                list(output)
        with self.assertRaisesRegex(NotFound, "has no command"):
            cat.wait()
        main.rollback(step, files_only=True)
        with self.assertRaisesRegex(Conflict, "is gone"):
            cat.wait()
        main.rollback(step)
        cat.send("back")
        cat.close_input()
        self.assertEqual(cat.wait().stdout, "back")
        main.run("touch later")
        main.undo()
        self.assertFalse(main.files.exists("later"))

    def test_gates_and_reviews_hold(self):
        def guard(intent: CommandIntent | StepIntent):
            if isinstance(intent, CommandIntent):
                return Refuse("no rm") if intent.command.startswith("rm ") else None
            return Refuse("no secrets") if any(change.path == "secret" for change in intent.changes) else None

        write("kept")
        main = coppice.new()
        with main.handle(guard):
            refused = [main.run(["rm", "kept"]), main.spawn(["bash", "-c", "rm kept"]).wait(), main.run("touch secret")]
            with self.assertRaisesRegex(PermissionError, "no rm"):
                main.files.remove("kept")
            with self.assertRaisesRegex(PermissionError, "no secrets"):
                main.files.write("secret", "")
            with ThreadPoolExecutor() as pool:
                pool.submit(main.exec, "touch begun; until [ -e secret ]; do sleep .01; done; sleep .2")
                eventually(lambda: main.files.exists("begun"))
                refused.append(main.run("touch secret"))
        verdicts = [(each.status, each.refusal.was_undone) for each in refused]
        self.assertEqual(verdicts, [(126, False), (126, False), (126, True), (126, True)])
        self.assertEqual([entry.name for entry in main.files.list()], ["kept"])

    def test_a_replay_names_what_goes_differently(self):
        main = coppice.new()
        server = main.spawn("echo $KEY >ready; sleep 600", env={"KEY": "k"})
        main.run("until [ -s ready ]; do sleep .01; done; cat ready -", input="given")
        main.files.move("ready", "a/moved")
        server.kill()
        server.wait()
        again = replays(main.name)
        self.assertEqual((again.status().step, again.files.read_text("a/moved")), (main.status().step, "k\n"))
        main.run("echo $SRANDOM")
        differs = subprocess.run(["coppice", "replay", main.name, "other"], capture_output=True, text=True)
        self.assertIn("the output of `echo $SRANDOM`", differs.stdout + differs.stderr)

    def test_on_an_image_one_runs_as_any_user(self):
        layout("oci", base(), User="app")
        main = coppice.new(dir=None, image="./oci")
        self.assertEqual(main.run("id -u >/dev/stdout; cat <<<$HOME").stdout, "1234\n/home/app\n")
        self.assertEqual(main.run("cat <<<$HOME", user="root").stdout, "/root\n")
        with self.assertRaisesRegex(NotFound, "bob"):
            main.run("true", user="bob")

    def test_an_input_that_fails_is_raised_and_never_passes_for_whole(self):
        def failing():
            yield b"part"
            raise OSError("the disk broke")

        write("input", "from a file")
        main = coppice.new()
        with open("input", "rb") as file, open("input") as text:
            self.assertEqual([main.exec("cat", input=each).stdout for each in (file, text)], ["from a file"] * 2)
        for run in main.exec, main.run:
            with self.assertRaisesRegex(TypeError, "not int"):
                run("cat", input=3)
            with self.assertRaisesRegex(OSError, "the disk broke"):
                run("cat && sleep .3 && touch whole", input=failing())
        time.sleep(0.5)
        self.assertEqual(main.exec("ls").stdout, "input\n")

    def test_asyncio_and_ports(self):
        async def use():
            main = await aio.Client().new()
            await main.files.write("page", "served")
            server = await main.spawn(["python3", "-um", "http.server", "-b", "127.0.0.1", "8000"])
            async with await server.output() as output:
                await anext(output)
            address = await main.forward_port(8000)
            self.assertEqual(urllib.request.urlopen(f"http://{address}/page").read(), b"served")
            begun = threading.Event()
            waiting = asyncio.create_task(main.run("echo; sleep 600", on_output=lambda *_: begun.set()))
            await asyncio.to_thread(begun.wait)
            waiting.cancel()
            await asyncio.to_thread(eventually, lambda: [each.id for each in main.sync.commands()] == [server.id])

        asyncio.run(use())
