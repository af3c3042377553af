//! Tells a client of changes in a folder of a running branch. The inotify instance is the daemon's, so no step holds it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coppice_machine::{Caller, FileJob};
use coppice_runtime::Error;
use coppice_runtime::api::{FileChange, Update, WatchFiles};
use coppice_trace::OsText;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader};
use rustix::io::Errno;

use super::files::{check_path, perform, whole};
use crate::daemon::Daemon;

/// How often to look whether the branch still has the same machine.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const CHANGES: [(ReadFlags, FileChange); 6] = [
    (ReadFlags::CREATE, FileChange::Created),
    (ReadFlags::MOVED_TO, FileChange::Created),
    (ReadFlags::MODIFY, FileChange::Written),
    (ReadFlags::DELETE, FileChange::Removed),
    (ReadFlags::MOVED_FROM, FileChange::MovedAway),
    (ReadFlags::ATTRIB, FileChange::Retouched),
];

struct Watcher<'a> {
    daemon: &'a Daemon,
    request: &'a WatchFiles,
    caller: &'a dyn Caller,
    instance: OwnedFd,
    /// By watch descriptor.
    folders: HashMap<i32, PathBuf>,
    /// The pid of its machine's init, once it has begun.
    machine: Option<i32>,
}

impl Watcher<'_> {
    fn ended(&self) -> Error {
        Error::conflict(format!(
            "the watch has ended, since {} has been put back, paused or ended",
            self.request.branch
        ))
    }

    /// Returns the folder's whole path, and what a recursive watch has found in it.
    fn add(&mut self, folder: &OsText) -> Result<(PathBuf, Vec<OsText>)> {
        let (Self { daemon, caller, .. }, WatchFiles { branch, is_recursive, actor, .. }) = (&*self, self.request);
        let (machine, (report, _)) = daemon.branches.beside(branch, *caller, |beside| {
            ensure!(self.machine.is_none_or(|pid| pid == beside.machine.init_pid), self.ended());
            let job = |workdir: &Path| FileJob::Watch { path: whole(workdir, folder), is_recursive: *is_recursive };
            Ok((beside.machine.init_pid, perform(daemon, (&beside, actor), job, Some(self.instance.as_fd()), *caller)?))
        })?;
        report.error.map_or(Ok(()), Err)?;
        let top = report.watches.first().context("nothing is watched")?.1.path().to_owned();
        self.folders.extend(report.watches.into_iter().map(|(watch, path)| (watch, path.path().to_owned())));
        self.machine = Some(machine);
        Ok((top, report.found))
    }

    /// Each with its whole path, and whether that is a folder.
    fn read(&mut self) -> Result<Vec<(PathBuf, FileChange, bool)>> {
        let (mut buffer, mut changes) = ([MaybeUninit::uninit(); 16 << 10], Vec::new());
        let mut reader = Reader::new(&self.instance, &mut buffer);
        loop {
            let event = match reader.next() {
                Err(Errno::AGAIN) => return Ok(changes),
                event => event?,
            };
            let flags = event.events();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                bail!(Error::conflict("more has changed than the watch could hold while its client was behind"));
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.folders.remove(&event.wd());
            }
            let change = CHANGES.iter().find(|(flag, _)| flags.contains(*flag));
            if let (Some(folder), Some(name), Some((_, change))) =
                (self.folders.get(&event.wd()), event.file_name(), change)
            {
                changes.push((
                    folder.join(OsStr::from_bytes(name.to_bytes())),
                    *change,
                    flags.contains(ReadFlags::ISDIR),
                ));
            }
            if reader.is_buffer_empty() {
                return Ok(changes);
            }
        }
    }
}

pub fn watch_files(daemon: &Daemon, request: WatchFiles, caller: &dyn Caller) -> Result<()> {
    check_path(&request.path)?;
    let branch = daemon.branches.existing(&request.branch)?;
    let _running = branch.keep_running();
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
        .context("cannot watch; the host's fs.inotify.max_user_instances may be used up")?;
    let mut watcher = Watcher { daemon, request: &request, caller, instance, folders: HashMap::new(), machine: None };
    let (top, _) = watcher.add(&request.path)?;
    let tell = |path: &Path, change| {
        caller.tell(Update::FileChanged { path: path.strip_prefix(&top).unwrap_or(path).into(), change })
    };
    caller.tell(Update::Watching { cursor: 0 });
    while !caller.hung_up().is_set() && !watcher.folders.is_empty() {
        caller.hung_up().wait(&[PollFd::new(&watcher.instance, PollFlags::IN)], Some(POLL_INTERVAL))?;
        caller.await_room();
        ensure!(branch.machine().map(|machine| machine.init_pid) == watcher.machine, watcher.ended());
        for (path, change, is_folder) in watcher.read()? {
            tell(&path, change);
            match change {
                // What was put in it before it was watched has had no event.
                FileChange::Created if is_folder && request.is_recursive => match watcher.add(&path.into()) {
                    Ok((_, found)) => found.iter().for_each(|path| tell(path.path(), FileChange::Created)),
                    // It has gone again, or isn't the user's to read.
                    Err(error) if error.downcast_ref::<Error>().is_some_and(|error| error.errno.is_some()) => {}
                    Err(error) => return Err(error),
                },
                FileChange::MovedAway if is_folder => watcher.folders.retain(|_, folder| !folder.starts_with(&path)),
                _ => {}
            }
        }
    }
    Ok(())
}
