import itertools
import os
from pathlib import Path

from images import base, layout
from support import Case, cli, write

import coppice
from coppice import Policy


class Files(Case):
    def test_each_change_is_a_step_and_a_failure_an_os_error(self):
        main = coppice.new()
        files, name = main.files, os.fsdecode(b"a/\xff b")
        entry = files.write(name, iter([b"one\r\n", "é"]), mode=0o750)
        self.assertEqual((entry.path, entry.size, entry.mode, entry.kind), (os.path.abspath(name), 7, 0o750, "file"))
        files.make_folder("a/deep/er")
        files.move(name, "b/moved")
        files.write("/tmp/outside", "")
        self.assertEqual([each.name for each in files.list(depth=2)], ["a", "deep", "b", "moved"])
        files.remove("a")
        self.assertEqual((main.status().step, main.at(1).read_text(name), files.exists("a")), (5, "one\r\né", False))
        self.assertIn("Removed", cli("log", main.name, "--oneline"))
        main.exec("mkfifo fifo; ln -s /proc/self/mem mem")
        for error, call, arguments in [
            (FileNotFoundError, files.read_bytes, ["absent"]),
            (FileNotFoundError, files.move, ["absent", "new/x"]),
            (IsADirectoryError, files.read_bytes, ["b"]),
            (IsADirectoryError, files.write, ["b", ""]),
            (NotADirectoryError, files.write, ["b/moved/x", ""]),
            (NotADirectoryError, files.list, ["b/moved"]),
            (PermissionError, files.write, ["mem", "x"]),
            (coppice.Conflict, files.read_bytes, ["fifo"]),
            (coppice.Invalid, files.read_bytes, ["a\0"]),
        ]:
            with self.subTest(arguments), self.assertRaises(error):
                call(*arguments)
        cli("replay", main.name, "again")
        self.assertEqual(coppice.branch("again").diff(main), [])

    def test_they_are_as_a_program_of_the_branch_finds_them(self):
        for name in "private/key", "fixed", "old/inner/file":
            write(name, "mine")
        main = coppice.new(policy=Policy(hidden=["private"], read_only=["fixed"]))
        main.exec("ln old/inner/file hard; ln -s private/key peek")
        fork = main.fork()
        for call, arguments in [(fork.files.read_text, ["peek"]), (fork.files.write, ["fixed", "x"])]:
            with self.assertRaises(OSError):
                call(*arguments)
        fork.files.move("old", "new")
        fork.files.write("hard", "both")
        self.assertEqual(fork.exec("cat new/inner/file fixed").stdout, "bothmine")
        self.assertEqual(Path("old/inner/file").read_text(), "mine")

    def test_a_user_has_only_its_own_rights(self):
        layout("oci", base(), User="app", WorkingDir="/home/app")
        files = coppice.new(dir=None, image="./oci").files
        self.assertEqual(files.write("dir/mine", "").user, "app")
        files.of("root").write("/secret", "word", mode=0o600)
        if not os.getuid():
            self.assertRaises(PermissionError, files.read_text, "/secret")
            self.assertRaises(PermissionError, files.write, "/other", "")
        self.assertEqual(files.of(0).read_text("/secret"), "word")

    def test_a_write_that_breaks_off_changes_nothing(self):
        def failing():
            yield bytes(3 << 20)
            raise KeyError("broke")

        write("file", "old")
        main = coppice.new()
        self.assertRaises(KeyError, main.files.write, "file", failing())
        self.assertEqual((main.files.read_text("file"), main.status().step), ("old", 0))

    def test_a_folder_goes_there_and_back(self):
        main, large = coppice.new(), os.urandom(5_000_000)
        write("up/é d/script", "#!/bin/sh\necho ran")
        os.chmod("up/é d/script", 0o755)
        Path("up/large").write_bytes(large)
        os.mkdir("up/empty")
        os.symlink("é d/script", "up/link")
        main.files.upload("up", "there")
        self.assertEqual(
            main.run("there/link; ln -s /etc there/out; ln -s .. there/up; mkfifo there/f").stdout, "ran\n"
        )
        main.files.download("there", "down")
        main.files.download("there/link", "one/file")
        self.assertEqual(sorted(os.listdir("down")), ["empty", "large", "link", "é d"])
        self.assertEqual((Path("down/large").read_bytes(), os.access("down/link", os.X_OK)), (large, True))
        self.assertEqual((Path("one/file").read_text(), main.status().step), ("#!/bin/sh\necho ran", 2))

    def test_a_watch_follows_new_folders(self):
        write("top/old/file")
        main = coppice.new().fork()
        with main.files.watch("top", recursive=True) as deep, main.files.watch("top") as flat:
            main.run("echo x >>top/old/file; mkdir -p top/new/er; touch top/new/er/made")
            seen = set()
            while not {("old/file", "written"), ("new/er/made", "created")} <= seen:
                change = next(deep)
                seen.add((change.path, change.change))
            main.run("mv top/new top/moved; rmdir top/moved/er 2>&- || rm -r top/moved")
            changes = [(each.path, each.change) for each in itertools.islice(flat, 4)]
            expected = [("new", "created"), ("new", "moved_away"), ("moved", "created"), ("moved", "removed")]
            self.assertEqual(changes, expected)
            main.rollback(0)
            with self.assertRaisesRegex(coppice.Conflict, "put back"):
                list(flat)
        self.assertRaises(FileNotFoundError, main.files.watch, "absent")
