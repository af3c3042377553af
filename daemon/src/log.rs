//! The daemon's log: `daemon.log` in the store, with a time and a span on each line.
//!
//! It names requests, branches and failures. No key, prompt, command or output is ever logged.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use coppice_runtime::Home;
use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;

/// A file that grows beyond this replaces the one before it, so the log is at most twice as large.
const MAX_FILE_BYTES: u64 = 4 << 20;
/// From the fewest lines to the most.
pub const LEVELS: [Level; 4] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG];

/// The place in [`LEVELS`] of the level that is in force.
static LEVEL: AtomicUsize = AtomicUsize::new(2);

pub fn set_level(level: Level) {
    LEVEL.store(LEVELS.iter().filter(|each| **each < level).count(), Ordering::Relaxed);
}

fn older(file: &Path) -> PathBuf {
    file.with_extension("log.1")
}

/// A file that is begun anew when it is full. Each write is one line.
struct Bounded {
    path: PathBuf,
    file: Mutex<Option<File>>,
    /// Whether each line also goes to standard error, for whoever runs the daemon in the foreground.
    is_echoed: bool,
}

impl Write for &Bounded {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let echoed = if self.is_echoed { io::stderr().write_all(line) } else { Ok(()) };
        let mut file = self.file.lock();
        if file.take_if(|file| file.metadata().is_ok_and(|it| it.len() >= MAX_FILE_BYTES)).is_some() {
            std::fs::rename(&self.path, older(&self.path))?;
        }
        let file = match &mut *file {
            Some(file) => file,
            none => none.insert(OpenOptions::new().create(true).append(true).mode(0o600).open(&self.path)?),
        };
        file.write_all(line).and(echoed).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends this process's log to the store, and has a panic on any thread end the process once it is logged. A daemon that
/// went on could hold a lock or a half-made change for good, while the next one starts from the last commits.
pub fn start(home: &Home, is_echoed: bool) {
    let file = std::sync::Arc::new(Bounded { path: home.log(), file: Mutex::default(), is_echoed });
    // Libraries' lines could have a header or a body in them.
    let is_wanted = dynamic_filter_fn(|line, _| {
        let level = LEVELS[LEVEL.load(Ordering::Relaxed)];
        line.target().starts_with("coppice") && (line.is_span() || *line.level() <= level)
    });
    let lines = tracing_subscriber::fmt::layer().with_target(false).log_internal_errors(false).with_writer(file);
    tracing_subscriber::registry().with(lines.with_filter(is_wanted)).init();
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let backtrace = std::backtrace::Backtrace::force_capture();
        tracing::error!("the thread {:?} {panic}\n{backtrace}", thread.name().unwrap_or_default());
        std::process::abort()
    }));
}

/// All that the log still has, oldest first.
pub fn read_log(home: &Home) -> io::Result<Vec<u8>> {
    let read = |file| match std::fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => read,
    };
    Ok([read(older(&home.log()))?, read(home.log())?].concat())
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn it_keeps_the_latest_lines_within_its_bound() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        let log = Bounded { path: home.log(), file: Mutex::default(), is_echoed: false };
        for number in 0..20_000 {
            (&log).write_all(format!("{number:999}\n").as_bytes()).unwrap();
        }
        let kept = String::from_utf8(read_log(&home).unwrap()).unwrap();
        let numbers = Vec::from_iter(kept.lines().map(|line| line.trim().parse::<u32>().unwrap()));
        assert!((MAX_FILE_BYTES..=2 * MAX_FILE_BYTES + 2000).contains(&(kept.len() as u64)));
        assert!(numbers.iter().copied().eq(20_000 - numbers.len() as u32..20_000));
    }

    /// It runs itself again as the process that panics.
    #[test]
    fn a_panic_on_any_thread_is_logged_and_ends_the_process() {
        if let Some(folder) = std::env::var_os("LOG_TEST_FOLDER") {
            start(&Home::at(folder).unwrap(), false);
            set_level(Level::ERROR);
            tracing::warn!("too low");
            let worker = || tracing::info_span!("request", branch = "main").in_scope(|| panic!("a planted fault"));
            std::thread::spawn(worker).join().unwrap_err();
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child.arg("a_panic_on_any_thread").env("LOG_TEST_FOLDER", folder.path()).current_dir(folder.path());
        assert_eq!(child.output().unwrap().status.signal(), Some(libc::SIGABRT));
        let logged = String::from_utf8(read_log(&Home::at(folder.path()).unwrap()).unwrap()).unwrap();
        assert!(logged.contains("ERROR request{branch=\"main\"}") && logged.contains("a planted fault"), "{logged}");
        assert!(!logged.contains("too low"), "{logged}");
    }
}
