//! A trial's store and its daemon.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::api::{self, Operation, Update};
use coppice_runtime::{Client, Error, ErrorKind, Home, Keys};
use parking_lot::Mutex;
use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, WaitOptions};
use tempfile::NamedTempFile;

use crate::tally::Tally;
use crate::watchdog::{TIMEOUT, Watchdog};

#[derive(clap::Args)]
pub struct Programs {
    #[arg(long, default_value = "coppice")]
    coppice: PathBuf,
    /// The Lean model's executable
    #[arg(long, default_value = "coppice-model")]
    pub model: PathBuf,
}

pub struct Site {
    pub folder: PathBuf,
    pub programs: Programs,
    pub tally: Arc<Tally>,
    /// While this is set, no answer counts as an acknowledgement.
    pub is_powerless: AtomicBool,
    /// It can't start a daemon, so that the trial says when there is one.
    client: Client,
    watchdog: Watchdog,
    daemon: Mutex<Option<Child>>,
    /// Not on the disk that a fault may strike.
    log: NamedTempFile,
}

pub fn await_that(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// A request for a new branch, with the same environment on every machine.
pub fn creation(name: &str, project: &Path) -> api::Create {
    let mut request = api::Create::new(name, project);
    request.env = [("PATH".to_owned(), "/usr/bin:/bin".into())].into();
    request
}

/// This process's children in other sessions, which are the daemon and whatever has outlived it.
fn children_apart() -> Result<Vec<Stat>> {
    let myself = Process::myself()?;
    let (session, children) =
        (myself.stat()?.session, myself.tasks()?.flatten().flat_map(|task| task.children()).flatten());
    Ok(children
        .filter_map(|pid| Process::new(pid as i32).ok()?.stat().ok())
        .filter(|child| child.session != session)
        .collect())
}

impl Site {
    pub fn open(folder: &Path, programs: Programs) -> Result<Self> {
        // Whatever outlives the daemon then becomes a child of this process.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        rustix::process::umask(0o022.into());
        let mut keys = Keys::default();
        keys.openai = Some(coppice_tests::KEY.to_owned());
        let tally = Arc::<Tally>::default();
        let site = Self {
            folder: folder.to_owned(),
            programs,
            watchdog: Watchdog::start(tally.clone()),
            tally,
            is_powerless: false.into(),
            client: Client::new(Home::at(folder.join("store"))?, "false").with_keys(keys),
            daemon: None.into(),
            log: NamedTempFile::new()?,
        };
        site.start().map(|()| site)
    }

    pub fn store(&self) -> &Path {
        self.client.home().path()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_else(|error| error.to_string())
    }

    pub fn call<O: Operation>(&self, request: &O) -> Result<O::Reply, Error> {
        self.converse(request, String::new(), |_| ())
    }

    fn converse<O: Operation>(
        &self,
        request: &O,
        input: String,
        mut on_update: impl FnMut(Update),
    ) -> Result<O::Reply, Error> {
        let reply = self.watchdog.timing(O::ROUTE, || {
            self.client.call_with_input(request, std::io::Cursor::new(input), |update| {
                on_update(update);
                Ok(())
            })
        });
        if self.is_powerless.load(Ordering::SeqCst) {
            Err(Error::new(ErrorKind::Failed, "the power is cut"))
        } else {
            reply
        }
    }

    /// For a call that may last as long as it likes. It hangs up once `is_over` is set, and then gives `None`.
    pub fn follow<O: Operation>(
        &self,
        request: &O,
        is_over: &Arc<AtomicBool>,
        on_update: impl FnMut(Update) -> std::io::Result<()>,
    ) -> Result<Option<O::Reply>, Error> {
        let is_over = is_over.clone();
        let client = self.client.clone().hanging_up_when(move || is_over.load(Ordering::SeqCst));
        client
            .call_with(request, on_update)
            .map(Some)
            .or_else(|error| if client.is_cancelled() { Ok(None) } else { Err(error) })
    }

    /// Also gives what it printed. A command that ran out of space counts as a failure of the disk.
    pub fn exec(&self, branch: &str, script: &str, input: String) -> Result<(api::Executed, String), Error> {
        let (mut request, mut printed, mut errors) = (api::Exec::new(branch, script), Vec::new(), Vec::new());
        request.has_input = !input.is_empty();
        let executed = self.converse(&request, input, |update| match update {
            Update::Stdout { data } => printed.extend(data),
            Update::Stderr { data } => errors.extend(data),
            _ => {}
        })?;
        match String::from_utf8_lossy(&errors) {
            errors if errors.contains("No space left") => Err(Error::new(ErrorKind::Failed, errors)),
            _ => Ok((executed, String::from_utf8_lossy(&printed).into_owned())),
        }
    }

    pub fn create(&self, name: &str, project: &Path) -> Result<api::Step> {
        Ok(self.call(&creation(name, project))?)
    }

    pub fn daemon(&self) -> Result<Process> {
        Ok(Process::new(self.daemon.lock().as_ref().context("there is no daemon")?.id() as i32)?)
    }

    /// Starts the daemon, unless it runs. Call it from the main thread, since the daemon is killed when its caller's thread ends.
    pub fn start(&self) -> Result<()> {
        if self.daemon.lock().is_some() {
            return Ok(());
        }
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "setsid"]).arg(&self.programs.coppice).args([
            "daemon",
            "run",
            "--announce",
        ]);
        command.env("COPPICE_HOME", self.store()).stdin(Stdio::null()).stdout(Stdio::piped());
        let (mut daemon, mut line) = (command.stderr(self.log.as_file().try_clone()?).spawn()?, String::new());
        BufReader::new(daemon.stdout.take().expect("it is piped")).read_line(&mut line)?;
        if let Some(error) = serde_json::from_str::<Option<Error>>(&line).context("the daemon ended as it started")? {
            daemon.wait()?;
            bail!(error);
        }
        ensure!(children_apart()?.iter().any(|child| child.pid == daemon.id() as i32), "this kernel lists no children");
        *self.daemon.lock() = Some(daemon);
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        let Some(mut daemon) = self.daemon.lock().take() else { return Ok(()) };
        self.call(&api::Stop::new())?;
        ensure!(daemon.wait()?.success(), "the daemon failed as it stopped");
        self.await_nothing_left()
    }

    pub fn kill(&self) -> Result<()> {
        let mut daemon = self.daemon.lock().take().context("there is no daemon")?;
        let status = daemon.kill().and_then(|()| daemon.wait())?;
        ensure!(status.signal() == Some(Signal::KILL.as_raw()), "the daemon had ended by itself, with {status}");
        self.await_nothing_left()
    }

    /// A sandbox's mounts are in namespaces that end with its processes.
    fn await_nothing_left(&self) -> Result<()> {
        let mut left = Vec::new();
        let ended = await_that("every process of the daemon has ended", || {
            left = children_apart()?;
            left.iter().for_each(|child| _ = rustix::process::waitpid(Pid::from_raw(child.pid), WaitOptions::NOHANG));
            Ok(left.is_empty())
        });
        ended.with_context(|| {
            format!("{:?} are left", Vec::from_iter(left.iter().map(|child| (child.pid, &child.comm))))
        })?;
        let stray =
            Process::myself()?.mountinfo()?.into_iter().find(|mount| mount.mount_point.starts_with(self.store()));
        ensure!(stray.is_none(), "a mount is left: {stray:?}");
        ensure!(!fs::read_to_string(&self.log)?.contains("panicked"), "the daemon panicked");
        Ok(())
    }

    pub fn verify(&self) -> Result<()> {
        match &self.call(&api::Verify::new())?.problems[..] {
            [] => Ok(()),
            problems => bail!("verify found: {}", problems.join("\n")),
        }
    }

    pub fn collect_all(&self) -> Result<api::Collected> {
        let mut request = api::Collect::new();
        request.keep_seconds = Some(0);
        Ok(self.call(&request)?)
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}
