//! Runs the host's git.

use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, bail};
use coppice_runtime::Error;

/// These keep git from starting the programs that a repository names.
const NO_PROGRAMS: [&str; 4] = ["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"];
/// With less than this, a disk counts as full.
const MIN_FREE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct Git {
    folder: PathBuf,
    env: Vec<(OsString, OsString)>,
    /// Whether it has the user's settings, and so may start their filters.
    is_the_users: bool,
}

impl Git {
    /// With no settings but those of the repository, if `GIT_DIR` is then given.
    pub fn plain() -> Self {
        let git = Self { folder: "/".into(), env: Vec::new(), is_the_users: false };
        git.with("GIT_CONFIG_NOSYSTEM", "1")
            .with("GIT_NO_REPLACE_OBJECTS", "1")
            .with("GIT_COMMITTER_NAME", "coppice")
            .with("GIT_COMMITTER_EMAIL", "coppice@localhost")
    }

    /// As the user would run it in a folder of theirs.
    pub fn of_user<'a>(folder: &Path, env: impl IntoIterator<Item = (&'a String, &'a coppice_trace::OsText)>) -> Self {
        let env = env.into_iter().map(|(name, value)| (name.into(), value.to_os_string())).collect();
        Self { folder: folder.to_owned(), env, is_the_users: true }
    }

    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().to_owned()));
        self
    }

    pub fn within(self, folder: &Path) -> Self {
        Self { folder: folder.to_owned(), ..self }
    }

    fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        let mut command = Command::new("git");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("LC_ALL", "C").env("GIT_LITERAL_PATHSPECS", "1").env("GIT_NO_LAZY_FETCH", "1");
        command.envs(self.env.clone());
        command.current_dir(&self.folder).args(NO_PROGRAMS).args(words).stderr(Stdio::piped());
        if self.is_the_users {
            coppice_machine::pass_on_no_capabilities(&mut command);
        }
        command
    }

    /// Fails only if git can't be started.
    fn finish(&self, words: &[impl AsRef<OsStr>], input: &[u8], [stdin, stdout]: [Stdio; 2]) -> Result<Output> {
        let mut child = match self.command(words).stdin(stdin).stdout(stdout).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound && self.folder.is_dir() => {
                bail!(Error::failed("this takes git, which is not on the daemon's PATH").hint("install git"))
            }
            child => child?,
        };
        let stdin = child.stdin.take().filter(|_| !input.is_empty());
        Ok(std::thread::scope(|scope| {
            if let Some(mut stdin) = stdin {
                // If git stops reading, its status says why.
                scope.spawn(move || stdin.write_all(input));
            }
            child.wait_with_output()
        })?)
    }

    pub fn run_into(&self, words: &[impl AsRef<OsStr>], input: &[u8], output: Stdio) -> Result<Vec<u8>> {
        self.checked(words, self.finish(words, input, [Stdio::piped(), output])?)
    }

    pub fn run_from(&self, words: &[impl AsRef<OsStr>], input: std::fs::File) -> Result<Vec<u8>> {
        self.checked(words, self.finish(words, &[], [input.into(), Stdio::piped()])?)
    }

    pub fn run(&self, words: &[impl AsRef<OsStr>], input: &[u8]) -> Result<Vec<u8>> {
        self.run_into(words, input, Stdio::piped())
    }

    /// For an answer such as an id.
    pub fn line(&self, words: &[impl AsRef<OsStr>], input: &[u8]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.run(words, input)?).trim_end().to_owned())
    }

    /// For a question, to which status 1 means no.
    pub fn ask(&self, words: &[impl AsRef<OsStr>]) -> Result<Option<Vec<u8>>> {
        let output = self.finish(words, &[], [Stdio::null(), Stdio::piped()])?;
        if output.status.code() == Some(1) { Ok(None) } else { self.checked(words, output).map(Some) }
    }

    /// Like [`Git::ask`], for an answer such as an id.
    pub fn ask_line(&self, words: &[impl AsRef<OsStr>]) -> Result<Option<String>> {
        Ok(self.ask(words)?.map(|answer| String::from_utf8_lossy(answer.trim_ascii()).into_owned()))
    }

    fn checked(&self, words: &[impl AsRef<OsStr>], output: Output) -> Result<Vec<u8>> {
        if output.status.success() {
            return Ok(output.stdout);
        }
        let (name, said) = (words[0].as_ref().display(), String::from_utf8_lossy(&output.stderr));
        // Git doesn't always say why a write failed.
        let is_full =
            rustix::fs::statvfs(&self.folder).is_ok_and(|disk| disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES);
        if is_full || ["Out of diskspace", "No space left on device"].iter().any(|words| said.contains(words)) {
            return Err(std::io::Error::from_raw_os_error(libc::ENOSPC)).with_context(|| format!("git {name} failed"));
        }
        // By now there may be room again.
        let guess =
            if said.contains("couldn't write '") { "; git gives no reason, and mostly the disk is full" } else { "" };
        bail!("git {name} failed: {}{guess}", Vec::from_iter(said.trim().lines().take(5)).join("; "))
    }
}

/// The parts of an output that each end in this byte.
pub fn records(output: &[u8], end: u8) -> impl Iterator<Item = &[u8]> {
    output.split(move |byte| *byte == end).filter(|record| !record.is_empty())
}

pub fn split_at(bytes: &[u8], mark: u8) -> (&[u8], &[u8]) {
    memchr::memchr(mark, bytes).map_or((bytes, &[]), |place| (&bytes[..place], &bytes[place + 1..]))
}
