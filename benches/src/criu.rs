//! CRIU on a shell and a Python process. They have no socket, on which some builds of CRIU fail.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions};

use crate::results::{Bench, timed};
use crate::run;

struct Tree {
    /// The shell leads its own group. None while the tree exists only as images.
    leader: Option<Pid>,
    folder: PathBuf,
}

impl Tree {
    fn start(scratch: &Path, mebibytes: usize) -> Result<Self> {
        // Restored processes are orphans, and their pids are free again only once they are reaped.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        let folder = tempfile::tempdir_in(scratch)?.keep();
        let python = format!(
            "import http.server, os, time; heap = os.urandom({mebibytes} << 20); open('ready', 'w'); time.sleep(1e6)"
        );
        let mut command = Command::new("setsid");
        command.args(["bash", "-c", r#"/usr/bin/python3 -c "$0" & wait"#, &python]).current_dir(&folder);
        let shell = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let tree = Self { leader: Some(Pid::from_child(&shell)), folder };
        run(Command::new("timeout")
            .args(["60", "sh", "-c", "until [ -e ready ]; do sleep .1; done"])
            .current_dir(&tree.folder))?;
        Ok(tree)
    }

    fn criu(&self, arguments: &[&str]) -> Result<String> {
        run(Command::new("criu").args(arguments).arg("--images-dir").arg(self.folder.join("images")))
    }

    fn dump(&self) -> Result<Duration> {
        let _ = std::fs::remove_dir_all(self.folder.join("images"));
        std::fs::create_dir(self.folder.join("images"))?;
        let leader = self.leader.context("nothing is running")?.to_string();
        timed(|| self.criu(&["dump", "--leave-running", "--tree", &leader]))
    }

    fn end(&mut self) -> Option<Pid> {
        let leader = self.leader.take()?;
        rustix::process::kill_process_group(leader, Signal::KILL).ok()?;
        while rustix::process::waitpgid(leader, WaitOptions::empty()).is_ok() {}
        Some(leader)
    }

    fn restore(&mut self) -> Result<Duration> {
        let leader = self.end();
        timed(|| self.criu(&["restore", "--restore-detached"])).inspect(|_| self.leader = leader)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.end();
        let _ = std::fs::remove_dir_all(&self.folder);
    }
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    if let Some(reason) = crate::absence(&["criu"], true) {
        return bench.note(format!("CRIU was not measured: {reason}."));
    }
    for (suffix, mebibytes, samples) in [("", 0, 100), (", 1 GiB", 1024, 20)] {
        bench.row(&format!("criu/dump{suffix}"), samples, || {
            let tree = Tree::start(scratch, mebibytes)?;
            Ok(move || tree.dump())
        });
        bench.row(&format!("criu/restore{suffix}"), samples, || {
            let mut tree = Tree::start(scratch, mebibytes)?;
            tree.dump()?;
            rustix::fs::syncfs(std::fs::File::open(scratch)?)?;
            Ok(move || tree.restore())
        });
    }
}
