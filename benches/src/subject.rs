//! A coppice daemon with one branch, `main`, in a scratch store.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coppice_runtime::api::{self, Update};
use coppice_runtime::{Client, Home, Keys};

use crate::results::{rest, timed};

/// Starts Python's HTTP server, and waits until it answers.
pub const SERVE: &str =
    "python3 -m http.server --bind 127.0.0.1 8000 & until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep .02; done";
/// Holds if the server answers.
pub const SERVES: &str = "exec 3<>/dev/tcp/127.0.0.1/8000; printf 'HEAD / HTTP/1.0\\r\\n\\r\\n' >&3; read -r _ code _ <&3; \
                          exec 3>&-; [[ $code = 200 ]]";
/// The server wakes this often.
const SERVER_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// An API key that no server knows.
pub const KEY: &str = "sk-made-up";
pub const STEP: &str = "echo $RANDOM >note";
pub const FIRST_COMMAND: &str = "echo changed >note";

/// How much the daemon has ready for a step.
#[derive(Clone, Copy)]
pub enum Readiness {
    /// It was forked a moment ago.
    Prepared,
    /// It was forked just now, so its memory is warm and no sandbox stands by.
    Warm,
    /// It is new, and only an earlier step's memory is warm.
    NeverForked,
    OnDisk,
    /// It is no step but the branch as it is now, whose server has run since it was last captured.
    Present,
}

pub fn make_project(folder: &Path, files: usize) -> Result<PathBuf> {
    let project = folder.join(format!("project-{files}"));
    if !project.exists() {
        for file in 0..files {
            let module = project.join(format!("module-{}", file / 50));
            std::fs::create_dir_all(&module)?;
            std::fs::write(module.join(format!("{file}.txt")), format!("line {file}\n").repeat(100))?;
        }
    }
    Ok(project)
}

pub struct Subject {
    pub client: Client,
    store: tempfile::TempDir,
}

impl Subject {
    /// A store that has no branch yet.
    pub fn empty(scratch: &Path) -> Result<Self> {
        let executable = std::env::var_os("COPPICE").context("set COPPICE to the executable, or run scripts/bench")?;
        let store = tempfile::tempdir_in(scratch)?;
        let mut keys = Keys::default();
        keys.anthropic = Some(KEY.to_owned());
        Ok(Self { client: Client::new(Home::at(store.path())?, executable).with_keys(keys), store })
    }

    pub fn creation(name: &str, project: &Path) -> api::Create {
        let mut create = api::Create::new(name, project);
        create.env.insert("PATH".to_owned(), "/usr/bin:/bin".into());
        create
    }

    /// The executable, for this store.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(std::env::var_os("COPPICE").unwrap_or_default());
        command.args(arguments).env("COPPICE_HOME", self.store.path());
        command
    }

    /// What the steps and their index take on disk, once the daemon has been left alone until that stays the same.
    pub fn mebibytes_at_rest(&self) -> Result<f64> {
        let mut last = String::new();
        loop {
            std::thread::sleep(Duration::from_secs(4));
            let now = crate::run(Command::new("du").args(["-kc", "packs", "index.db"]).current_dir(&self.store));
            // A pack may go while it is being counted.
            let now = now.unwrap_or_default();
            if let Some(total) = now.lines().last().filter(|_| now == last) {
                return Ok(total.trim_end_matches("total").trim().parse::<f64>()? / 1024.0);
            }
            last = now;
        }
    }

    /// Step 1 runs `first`.
    pub fn start(scratch: &Path, project: &Path, first: &str) -> Result<Self> {
        Self::start_with(scratch, &Self::creation("main", project), first)
    }

    pub fn start_with(scratch: &Path, create: &api::Create, first: &str) -> Result<Self> {
        let subject = Self::empty(scratch)?;
        subject.client.call(create)?;
        subject.exec("main", first)?;
        subject.settle().map(|()| subject)
    }

    fn printing<O: api::Operation>(&self, request: &O) -> Result<(O::Reply, String)> {
        let mut output = Vec::new();
        let reply = self.client.call_with(request, |update| {
            if let Update::Stdout { data } = update {
                output.extend(data);
            }
            Ok(())
        })?;
        Ok((reply, String::from_utf8(output)?))
    }

    /// Fails unless the command succeeds and its step is complete. Returns its output.
    pub fn exec(&self, branch: &str, command: &str) -> Result<String> {
        let (executed, output) = self.printing(&api::Exec::new(branch, command))?;
        ensure!(executed.status == 0 && executed.step.complete, "`{command}` gave {executed:?}");
        Ok(output)
    }

    /// Fails unless the agent succeeds. Returns its output.
    pub fn record(&self, name: &str, project: &Path, upstream: &str, program: &[String]) -> Result<String> {
        let program = Vec::from_iter(program.iter().map(|word| word.as_str().into()));
        let mut run = api::Run::new(Self::creation(name, project), program);
        run.upstream = Some(upstream.to_owned());
        let (ended, output) = self.printing(&run)?;
        let is_complete = self.client.call(&api::Log::new(name))?.iter().all(|step| step.complete);
        ensure!(ended.status == Some(0) && is_complete, "the agent gave {ended:?}");
        Ok(output)
    }

    pub fn fork(&self, rev: &str, name: &str) -> Result<()> {
        Ok(self.client.call(&api::Fork::new(rev, name)).map(drop)?)
    }

    /// The last step of `main`, as `main@N`. A fork of the bare name would also save what `main` has done since.
    pub fn last_step(&self) -> Result<String> {
        let mut request = api::ListBranches::new();
        request.name = Some("main".to_owned());
        Ok(format!("main@{}", self.client.call(&request)?.pop().context("there is no main")?.step))
    }

    pub fn discard(&self, name: &str) -> Result<()> {
        let mut request = api::Discard::new(name);
        request.force = true;
        Ok(self.client.call(&request).map(drop)?)
    }

    /// Replaces the daemon with a new one, which has nothing in memory.
    pub fn restart(&self) -> Result<()> {
        self.client.stop_daemon(|_| Ok(()))?;
        Ok(self.client.call(&api::Status::new()).map(drop)?)
    }

    /// Syncs the store's disk, so that no step that is measured waits for earlier writes.
    pub fn settle(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(std::fs::File::open(&self.store)?)?)
    }

    /// Times a fork of `main`, and `command` in it. `work` makes a new step. `proof` must then hold in the fork:
    /// speed counts only if the state is really there.
    pub fn time_fork(&self, readiness: Readiness, work: &str, command: Option<&str>, proof: &str) -> Result<Duration> {
        match readiness {
            Readiness::Prepared => {}
            Readiness::Warm => {
                let step = self.last_step()?;
                rest();
                self.fork(&step, "before")?;
                let start = Instant::now();
                self.fork(&step, "try")?;
                let time = start.elapsed();
                self.exec("try", proof)?;
                return self.discard("before").and_then(|()| self.discard("try")).map(|()| time);
            }
            // The step after one that was forked is prepared too.
            Readiness::NeverForked => (0..2).try_for_each(|_| self.exec("main", work).map(drop))?,
            Readiness::Present => std::thread::sleep(SERVER_POLL_INTERVAL),
            Readiness::OnDisk => self.restart()?,
        }
        let rev = if matches!(readiness, Readiness::Present) { "main".to_owned() } else { self.last_step()? };
        let time = timed(|| {
            self.fork(&rev, "try")?;
            command.map(|command| self.exec("try", command)).transpose()
        })?;
        self.exec("try", proof)?;
        self.discard("try").map(|()| time)
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.client.stop_daemon(|_| Ok(()));
    }
}
