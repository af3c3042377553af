//! Notices when some files are first opened. Until then, nothing in a sandbox can depend on what they hold.

use std::collections::HashSet;
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_trace::disk::path_to;
use coppice_trace::{Event, LogFailure, OsText};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;

pub struct Openings {
    inotify: Option<OwnedFd>,
    /// Each with its watch. One that has none counts as opened.
    unopened: Vec<(OsText, Option<i32>)>,
}

impl Openings {
    pub fn of(files: Vec<OsText>) -> Self {
        Self { inotify: None, unopened: files.into_iter().map(|file| (file, None)).collect() }
    }

    /// Before anything in the sandbox runs.
    pub fn watch(&mut self, init: i32) {
        if self.unopened.is_empty() {
            return;
        }
        self.add_watches(init).or_warn("watch traced files, which now count as opened");
    }

    fn add_watches(&mut self, init: i32) -> Result<()> {
        let inotify = &*self.inotify.insert(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
        let root = File::open(format!("/proc/{init}/root"))?;
        let watch = |file: &OsText| -> Result<i32> {
            let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
            let found = openat2(&root, file.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)?;
            // A link or an unlink changes its attributes.
            let events = WatchFlags::OPEN | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF | WatchFlags::ONESHOT;
            Ok(inotify::add_watch(inotify, path_to(&found), events)?)
        };
        for (file, its_watch) in &mut self.unopened {
            watch(file).map(|watch| *its_watch = Some(watch)).or_debug("watch a traced file");
        }
        Ok(())
    }

    /// The watches that have gone off, or `None` if any may have.
    fn heard(&self) -> Option<HashSet<i32>> {
        let (mut buffer, mut heard) = ([MaybeUninit::uninit(); 4096], HashSet::new());
        let mut events = inotify::Reader::new(self.inotify.as_ref()?, &mut buffer);
        loop {
            match events.next() {
                Ok(event) if !event.events().contains(ReadFlags::QUEUE_OVERFLOW) => heard.insert(event.wd()),
                Err(Errno::AGAIN) => return Some(heard),
                _ => return None,
            };
        }
    }

    pub fn take_event(&mut self) -> Option<Event> {
        let heard = self.heard();
        let is_opened = |(_, watch): &mut (_, Option<i32>)| {
            heard.as_ref().zip(*watch).is_none_or(|(heard, watch)| heard.contains(&watch))
        };
        let paths: Vec<_> = self.unopened.extract_if(.., is_opened).map(|(file, _)| file).collect();
        (!paths.is_empty()).then_some(Event::Opened { paths })
    }

    pub fn unopened(&self) -> Vec<OsText> {
        self.unopened.iter().map(|(file, _)| file.clone()).collect()
    }
}
