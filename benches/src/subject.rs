//! A coppice daemon with one branch, `main`, in a scratch store.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_runtime::api::{self, Update};
use coppice_runtime::{Client, Home};

/// Starts Python's HTTP server, and waits until it answers.
pub const SERVE: &str =
    "python3 -m http.server --bind 127.0.0.1 8000 & until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep .02; done";
pub const FIRST_COMMAND: &str = "echo changed >note";

pub fn make_project(folder: &Path, files: usize) -> Result<PathBuf> {
    let project = folder.join(format!("project-{files}"));
    if !project.exists() {
        for file in 0..files {
            let module = project.join(format!("module-{}", file / 50));
            std::fs::create_dir_all(&module)?;
            std::fs::write(module.join(format!("{file}.txt")), format!("line {file}\n").repeat(100))?;
        }
        // Or the steps that are measured would wait for these files to reach the disk.
        rustix::fs::syncfs(std::fs::File::open(&project)?)?;
    }
    Ok(project)
}

pub struct Subject {
    pub client: Client,
    _store: tempfile::TempDir,
}

impl Subject {
    /// Step 1 runs `first`.
    pub fn start(scratch: &Path, project: &Path, first: &str) -> Result<Self> {
        let executable = std::env::var_os("COPPICE").context("set COPPICE to the executable, or run scripts/bench")?;
        let store = tempfile::tempdir_in(scratch)?;
        let subject = Self { client: Client::new(Home::at(store.path())?, executable), _store: store };
        let mut create = api::Create::new("main", project);
        create.env.insert("PATH".to_owned(), "/usr/bin:/bin".into());
        subject.client.call(&create)?;
        subject.exec("main", first)?;
        rustix::fs::syncfs(std::fs::File::open(scratch)?)?;
        Ok(subject)
    }

    /// Fails unless the command succeeds and its step is complete. Returns its output.
    pub fn exec(&self, branch: &str, command: &str) -> Result<String> {
        let mut output = Vec::new();
        let executed = self.client.call_with(&api::Exec::new(branch, command), |update| {
            if let Update::Stdout { data } = update {
                output.extend(data);
            }
            Ok(())
        })?;
        ensure!(executed.status == 0 && executed.step.complete, "`{command}` gave {executed:?}");
        Ok(String::from_utf8(output)?)
    }

    pub fn fork(&self, rev: &str, name: &str) -> Result<()> {
        Ok(self.client.call(&api::Fork::new(rev, name)).map(drop)?)
    }

    /// Ends a fork, after seeing that `proof` holds in it: speed counts only if the state is really there.
    pub fn check_and_discard(&self, name: &str, proof: &str) -> Result<()> {
        self.exec(name, proof)?;
        Ok(self.client.call(&api::Discard::new(name)).map(drop)?)
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.client.stop_daemon(|_| Ok(()));
    }
}
