//! Notes which names change in the upper layers, so that a step needn't walk them.
//!
//! One inotify instance serves every branch, since a user may have only 128.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_trace::disk::path_to;
use coppice_trace::{LogFailure, OsText};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

/// Events pile up for this long between reads, which spares the writer a wake-up for each.
const PAUSE: Duration = Duration::from_millis(5);
/// Past this, reading the whole folder is as quick.
const MAX_NAMES: usize = 10_000;

/// What happened in one folder.
#[derive(Default)]
pub(super) struct Noted {
    /// Each with whether it may now be another file than before.
    pub names: HashMap<OsText, bool>,
    pub is_overfull: bool,
}

#[derive(Default)]
struct Notes {
    by_watch: HashMap<i32, Noted>,
    overflows: u64,
}

pub struct Watcher {
    inotify: OwnedFd,
    notes: Mutex<Notes>,
    hears_writes: OnceLock<bool>,
}

impl Watcher {
    pub(crate) fn new() -> Result<Self> {
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context("opening an inotify instance")?;
        Ok(Self { inotify, notes: Mutex::default(), hears_writes: OnceLock::new() })
    }

    /// Starts a thread that lasts as long as the process.
    pub fn start() -> Result<Arc<Self>> {
        let watcher = Arc::new(Self::new()?);
        let reader = watcher.clone();
        std::thread::Builder::new().name("watcher".into()).spawn(move || {
            // Now, so that the first step needn't wait for the answer.
            reader.hears_writes();
            loop {
                poll(&mut [PollFd::new(&reader.inotify, PollFlags::IN)], None).or_debug("wait for changed files");
                reader.drain(&mut reader.notes.lock());
                std::thread::sleep(PAUSE);
            }
        })?;
        Ok(watcher)
    }

    fn hears_writes(&self) -> bool {
        *self.hears_writes.get_or_init(|| self.try_hearing_a_write().is_ok())
    }

    /// Before Linux 6.5, a write through an overlay gives no event in its upper folder.
    pub(crate) fn try_hearing_a_write(&self) -> Result<()> {
        crate::probes::on_an_overlay(|merged, upper| {
            let mut file = File::create(merged.join("file"))?;
            let watch = self.add_watch(File::open(upper)?.as_fd()).context("adding an inotify watch")?;
            file.write_all(b"written")?;
            ensure!(!self.take(|each| each == watch).0.is_empty(), "a write through an overlay gave no event");
            Ok(())
        })
    }

    /// `None` when the user has no watches left, or a watch would miss changes.
    pub(super) fn watch(&self, folder: BorrowedFd) -> Option<i32> {
        self.hears_writes().then(|| self.add_watch(folder).ok())?
    }

    fn add_watch(&self, folder: BorrowedFd) -> rustix::io::Result<i32> {
        use WatchFlags as W;
        let events = W::MODIFY | W::ATTRIB | W::CLOSE_WRITE | W::MOVE | W::CREATE | W::DELETE;
        inotify::add_watch(&self.inotify, path_to(&folder), events)
    }

    /// Takes what was noted for the watches that `is_ours`, and tells how often the queue has overflowed so far.
    pub(super) fn take(&self, is_ours: impl Fn(i32) -> bool) -> (Vec<(i32, Noted)>, u64) {
        let mut notes = self.notes.lock();
        self.drain(&mut notes);
        (notes.by_watch.extract_if(|watch, _| is_ours(*watch)).collect(), notes.overflows)
    }

    fn drain(&self, notes: &mut Notes) {
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // Bounded by what is queued now, or one busy branch could keep another's step here for ever.
        let mut queued = rustix::io::ioctl_fionread(&self.inotify).unwrap_or(u64::MAX);
        while queued > 0 || !reader.is_buffer_empty() {
            let Ok(event) = reader.next() else { break };
            let name = event.file_name().map_or(&[][..], |name| name.to_bytes_with_nul());
            queued = queued.saturating_sub(16 + name.len().next_multiple_of(16) as u64);
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                notes.overflows += 1;
            } else if event.events().contains(ReadFlags::IGNORED) {
                notes.by_watch.remove(&event.wd());
            } else {
                let noted = notes.by_watch.entry(event.wd()).or_default();
                noted.is_overfull |= noted.names.len() >= MAX_NAMES;
                if let Some(name) = event.file_name().filter(|_| !noted.is_overfull) {
                    let replaces = ReadFlags::CREATE | ReadFlags::DELETE | ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO;
                    *noted.names.entry(OsText::from_bytes(name.to_bytes())).or_default() |=
                        event.events().intersects(replaces);
                }
            }
        }
    }
}
