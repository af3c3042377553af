//! Follows a sandbox's processes and files from one capture to the next.
//!
//! It has a lock of its own, so that any thread can read the files as they are now, even in the middle of a command.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_checkpoint::{Capture, CaptureContext, Image, Tracker, Unwatched};
use coppice_sandbox::{Changes, Mediator, Suspects};
use coppice_trace::{Id, InUse, Pin, Root, Store, Writer};
use parking_lot::Mutex;

use super::activity::Activity;
use crate::init::Init;
use crate::wakeup::is_readable;

/// A capture this recent stands for the present, though its timers have run on.
const MAX_TIMER_LAG: Duration = Duration::from_secs(1);

/// What the last capture lacks of the sandbox as it is now.
#[derive(Clone, Copy, PartialEq)]
pub enum Lag {
    Nothing,
    /// Nothing has run, but some timer is nearer to its end.
    Time,
    Work,
}

/// All that a machine's next capture builds on. The machine shares it with those who read its files.
pub struct Recorder {
    pub(super) tracker: Tracker,
    changes: Changes,
    mediator: Arc<Mediator>,
    /// The pid and the pidfd of the sandbox's init.
    init: (i32, Arc<OwnedFd>),
    /// The tree of the last capture that was committed.
    captured: Id,
    /// The last process image that was committed. The next builds on its pages, though no ref need reach it by then.
    image: Option<Pin>,
    /// The scheduler's counts at the last capture that was committed.
    activity: Option<Activity>,
    /// The time of that capture, if some process was waiting for a timer.
    timed_since: Option<Instant>,
    /// What the processes held when they were last stopped, and still hold if they haven't run.
    held: Unwatched,
    /// A later tree that is stored, which the next capture builds on though no commit need have it.
    read_since: Option<(Id, Pin)>,
    /// The latest interim commit since that capture.
    interim: Option<(Id, Pin)>,
}

/// What was read of a stopped sandbox.
pub struct Reading {
    pub files: Id,
    activity: Option<Activity>,
    timed_since: Option<Instant>,
}

/// The files that may have changed with no inotify event. It takes `unwritten`, which holds only for the capture that found it.
fn suspects(Unwatched { mapped, unwritten, open, is_partial }: &mut Unwatched) -> Suspects {
    Suspects {
        mapped: mapped.clone(),
        unwritten: std::mem::take(unwritten),
        open: open.clone(),
        is_partial: *is_partial,
    }
}

impl Recorder {
    pub(super) fn new(
        init: &Init,
        tracker: Tracker,
        changes: Changes,
        mediator: Arc<Mediator>,
        files: Id,
    ) -> Arc<Mutex<Self>> {
        let (init, (activity, timed_since, held, read_since, interim)) =
            ((init.pid, init.process()), Default::default());
        Mutex::new(Self {
            tracker,
            changes,
            mediator,
            init,
            captured: files,
            image: None,
            activity,
            timed_since,
            held,
            read_since,
            interim,
        })
        .into()
    }

    /// Call this once the sandbox's processes have been let go.
    pub(super) fn note_start(&mut self, has_timer: bool) {
        (self.activity, self.timed_since) = (Activity::under(self.init.0), has_timer.then(Instant::now));
    }

    /// Stops the processes, and stores them and the files. Without a [`CaptureContext`] it stores only the files.
    pub(super) fn capture(
        &mut self,
        around: Option<&CaptureContext>,
        writer: &mut Writer,
    ) -> Result<(Option<Capture>, Reading)> {
        let Self { tracker, changes, mediator, init, held, .. } = self;
        let mut read = |writer: &mut Writer, unwatched| {
            *held = unwatched;
            let files = changes.capture(writer, suspects(held), mediator.take_touched())?;
            Ok(Reading { files, activity: around.and_then(|_| Activity::under(init.0)), timed_since: None })
        };
        match around {
            Some(around) => tracker.capture(around, writer, read).map(|(image, reading)| {
                let timed_since = image.as_ref().is_ok_and(Image::has_timer).then(Instant::now);
                (Some(image), Reading { timed_since, ..reading })
            }),
            None => tracker.hold(|unwatched| read(writer, unwatched)).map(|reading| (None, reading)),
        }
    }

    pub(super) fn note_committed(&mut self, reading: Reading, image: Option<Pin>) {
        self.image = image.or(self.image.take());
        (self.captured, self.activity, self.timed_since) = (reading.files, reading.activity, reading.timed_since);
        (self.read_since, self.interim) = (None, None);
    }

    /// Call this when a capture was not committed, since later ones would build on it.
    pub(super) fn forget(&mut self) {
        self.tracker.forget();
        self.changes.forget(self.last_stored());
    }

    fn last_stored(&self) -> Id {
        self.read_since.as_ref().map_or(self.captured, |(tree, _)| *tree)
    }

    /// The tree of the last capture that was committed.
    pub fn captured(&self) -> Id {
        self.captured
    }

    pub fn has_ended(&self) -> bool {
        is_readable(&self.init.1)
    }

    fn is_still(&self) -> bool {
        self.activity
            .as_ref()
            .is_some_and(|then| Activity::under(self.init.0).is_some_and(|now| now.is_still_since(then)))
    }

    /// Whether some process was waiting for a timer at the last capture.
    pub fn has_timer(&self) -> bool {
        self.timed_since.is_some()
    }

    pub fn lag(&mut self, store: &Store) -> Lag {
        // Files that can't be stored are new ones.
        if !(self.is_still() && self.store_files(store, true).is_ok_and(|tree| tree == self.captured)) {
            return Lag::Work;
        }
        if self.timed_since.is_some_and(|since| since.elapsed() > MAX_TIMER_LAG) { Lag::Time } else { Lag::Nothing }
    }

    /// Stores the files as they are at one instant. The tree is kept until the next capture, or the next call.
    pub fn read_files(&mut self, store: &Store) -> Result<Id> {
        if self.is_still() {
            let tree = self.store_files(store, true)?;
            if self.is_still() {
                return Ok(tree);
            }
        }
        self.store_files(store, false)
    }

    fn store_files(&mut self, store: &Store, is_still: bool) -> Result<Id> {
        let (in_use, mut writer, before) = (store.in_use(), store.writer(), self.last_stored());
        let read = match is_still {
            true => self
                .changes
                .capture(&mut writer, suspects(&mut self.held), self.mediator.take_touched())
                .map_err(Into::into),
            false => self.capture(None, &mut writer).map(|(_, reading)| reading.files),
        };
        let stored = read.and_then(|tree| {
            if tree != before {
                writer.commit_lazily(|_| Ok(()))?;
                self.read_since = Some((tree, in_use.pin(Root::Tree(tree))));
            }
            Ok(tree)
        });
        stored.inspect_err(|_| self.changes.forget(before))
    }

    pub fn interim(&self) -> Option<Id> {
        self.interim.as_ref().map(|(id, _)| *id)
    }

    /// The next commit will name it.
    pub fn note_interim(&mut self, in_use: &InUse, id: Id) {
        self.interim = Some((id, in_use.pin(Root::Commit(id))));
    }
}
