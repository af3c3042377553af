//! The central promise: a process can't tell whether it is the original or was restored.
//!
//! A subject sets itself up, writes a random token to `/tmp/ready` and waits for `/tmp/go`. Then it checks what it
//! holds and writes the token, which it kept in memory, to `/tmp/verdict`. Any other verdict is a failure.

use crate::{Rig, eventually};

impl Rig {
    /// Runs `setup`, then `check` in each copy of that process. `check` fails by raising.
    /// Both may be indented, and may use what `programs/subject.py` imports and defines.
    #[track_caller]
    pub fn python_survives(&self, setup: &str, check: &str) {
        self.add_program("subject.py");
        self.write("setup.py", dedent(setup));
        self.write("check.py", dedent(check));
        self.subject_survives("python3 subject.py");
    }

    /// The same for a C file of `tests/programs`, written with `subject.h`.
    #[track_caller]
    pub fn c_survives(&self, file: &str) {
        self.compile("cc -pthread", file, "subject");
        self.subject_survives("./subject");
    }

    /// The same for a subject that this command starts.
    #[track_caller]
    pub fn subject_survives(&self, start: &str) {
        self.run("new main");
        let ready = eventually("[ -s /tmp/ready -o -s /tmp/verdict ]");
        let launch = format!("{{ {start} || echo status $? >>/tmp/verdict; }} >/tmp/output 2>&1 &");
        let token = self.exec("main", &format!("{launch} {ready}; cat /tmp/output >&2; cat /tmp/ready"));
        let verdict = eventually("[ -s /tmp/verdict ]");
        let ask = format!(": >/tmp/go; {verdict}; cat /tmp/output >&2; cat /tmp/verdict");
        self.in_every_copy(|branch| {
            let answer = self.try_exec(branch, &ask);
            assert!(answer.text() == token, "the subject failed in {branch}: {}\n{}", answer.text(), answer.stderr);
        });
    }

    /// Changes a process's maps at random for some steps, and rolls back to each of them.
    pub fn memory_survives_shuffling(&self, steps: usize) {
        self.add_program("shuffle_memory.py");
        self.run("new main");
        self.exec(
            "main",
            "coproc python3 shuffle_memory.py; ask() { echo $1 >&${COPROC[1]}; read -ru $COPROC && echo $REPLY; }",
        );
        let mut digests = Vec::new();
        for round in 0..steps {
            digests.push((self.exec("main", "ask change"), self.id("main")));
            if round % 4 == 3 {
                // Restored memory must be tracked as well as the original was.
                self.run("rollback main main");
            }
        }
        for _ in ["warm", "from disk"] {
            for (digest, id) in &digests {
                self.run(&format!("rollback main {id}"));
                assert_eq!(&self.exec("main", "ask look"), digest);
            }
            self.run("daemon stop");
        }
    }

    /// Calls `check` with `main`, and with copies that were made of it before any check ran:
    /// a fork, a fork of that fork, and a branch that comes back from disk under a new daemon.
    #[track_caller]
    pub fn in_every_copy(&self, mut check: impl FnMut(&str)) {
        self.run("fork main fork");
        self.run("fork main from-disk");
        // Without a step of its own, the second fork would come from the first one's image.
        self.exec("fork", ":");
        self.run("fork fork fork-of-fork");
        ["main", "fork", "fork-of-fork"].into_iter().for_each(&mut check);
        self.run("daemon stop");
        check("from-disk");
    }
}

pub(crate) fn dedent(code: &str) -> String {
    let lines = || code.lines().filter(|line| !line.trim().is_empty());
    let margin = lines().map(|line| line.len() - line.trim_start().len()).min().unwrap_or(0);
    lines().map(|line| format!("{}\n", &line[margin..])).collect()
}
