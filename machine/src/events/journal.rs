//! Every branch's events as they happen, in files that watchers read at their own pace. A run never waits for one.
//!
//! A cursor is a file's number times 2³², plus an offset in it. Each daemon starts a new file, so that a power cut,
//! which may shorten the last one, can't give two events the same cursor.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use coppice_runtime::Error;
use coppice_runtime::api::Notice;
use coppice_trace::{Event, Id, LogFailure};
use jiff::Timestamp;
use parking_lot::{Condvar, Mutex};

const FILE_BYTES: u64 = 8 << 20;
const KEPT_BYTES: u64 = 64 << 20;
const KEPT_FILES: usize = 256;

/// The events of all branches, for `watch`. The daemon owns the only one.
pub struct Journal {
    folder: PathBuf,
    end: Mutex<End>,
    has_grown: Condvar,
}

struct End {
    number: u64,
    length: u64,
    /// None while the disk is too full to make it.
    file: Option<File>,
}

impl End {
    fn cursor(&self) -> u64 {
        self.number << 32 | self.length
    }
}

impl Journal {
    pub fn open(folder: PathBuf) -> Self {
        let journal =
            Self { folder, end: Mutex::new(End { number: 0, length: 0, file: None }), has_grown: Condvar::new() };
        let number = journal.files().last().map_or(1, |(number, metadata)| number + u64::from(metadata.len() > 0));
        *journal.end.lock() = journal.begin(number);
        journal
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:08}"))
    }

    /// Oldest first.
    fn files(&self) -> Vec<(u64, fs::Metadata)> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries
            .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?)))
            .collect();
        files.sort_by_key(|(number, _)| *number);
        files
    }

    fn begin(&self, number: u64) -> End {
        let mut bytes = 0;
        for (count, (older, metadata)) in self.files().into_iter().rev().enumerate() {
            if bytes >= KEPT_BYTES || count >= KEPT_FILES {
                fs::remove_file(self.path(older)).or_warn("remove an old file of the journal");
            }
            bytes += metadata.len();
        }
        End {
            number,
            length: 0,
            file: fs::create_dir_all(&self.folder).and_then(|()| File::create(self.path(number))).ok(),
        }
    }

    pub fn publish(&self, branch: &str, events: impl IntoIterator<Item = Event>) {
        self.append(branch, None, events);
    }

    pub fn publish_note(&self, branch: &str, step: Id, note: Event) {
        self.append(branch, Some(step), [note]);
    }

    /// On a full disk they are lost to watchers, though not to their step.
    fn append(&self, branch: &str, note_on: Option<Id>, events: impl IntoIterator<Item = Event>) {
        let (mut lines, time) = (Vec::new(), Timestamp::now());
        for event in events {
            serde_json::to_writer(&mut lines, &Notice { cursor: 0, time, branch: branch.to_owned(), note_on, event })
                .expect("events have only string keys");
            lines.push(b'\n');
        }
        let mut end = self.end.lock();
        if end.length >= FILE_BYTES || end.file.is_none() {
            *end = self.begin(end.number + u64::from(end.file.is_some()));
        }
        match end.file.as_ref().map(|file| file.write_all_at(&lines, end.length).map_err(|_| file.set_len(end.length)))
        {
            Some(Ok(())) => end.length += lines.len() as u64,
            _ => return tracing::warn!("cannot write to the journal, so watchers miss some events of {branch}"),
        }
        self.has_grown.notify_all();
    }

    pub fn end(&self) -> u64 {
        self.end.lock().cursor()
    }

    pub fn start(&self) -> u64 {
        self.files().first().map_or_else(|| self.end(), |(number, _)| number << 32)
    }

    pub fn await_more(&self, cursor: u64, timeout: Duration) {
        self.has_grown.wait_while_for(&mut self.end.lock(), |end| end.cursor() == cursor, timeout);
    }

    /// Removes the finished files whose last event is older than this many seconds since the epoch.
    pub fn forget_before(&self, time: i64) {
        let current = self.end.lock().number;
        let is_old = |(number, metadata): &(u64, fs::Metadata)| {
            *number < current && std::os::unix::fs::MetadataExt::mtime(metadata) <= time
        };
        for (number, _) in self.files().into_iter().take_while(is_old) {
            fs::remove_file(self.path(number)).or_warn("remove an old file of the journal");
        }
    }

    /// Hands over all that there is after `cursor`, and moves that on.
    pub fn read(&self, cursor: &mut u64, mut each: impl FnMut(Notice) -> Result<()>) -> Result<()> {
        let (end, stranger) = (self.end(), Error::invalid(format!("{cursor} is no cursor of this store")));
        if *cursor > end {
            bail!(stranger);
        }
        while *cursor < end {
            let (number, offset) = (*cursor >> 32, *cursor & u64::from(u32::MAX));
            let Ok(mut file) = File::open(self.path(number)) else {
                let error = Error::not_found(format!("the events after cursor {cursor} are no longer kept"));
                bail!(error.hint("`coppice log` has every step, and --from 0 starts at the oldest event that is kept"));
            };
            let mut before = *b"\n";
            if offset > 0 && file.read_at(&mut before, offset - 1).is_ok() && before != *b"\n" {
                bail!(stranger);
            }
            file.seek(SeekFrom::Start(offset))?;
            for line in BufReader::new(file.take(end - *cursor)).split(b'\n') {
                let line = line?;
                *cursor += line.len() as u64 + 1;
                // A power cut may have left half a line.
                serde_json::from_slice(&line)
                    .ok()
                    .map_or(Ok(()), |notice| each(Notice { cursor: *cursor, ..notice }))?;
            }
            *cursor = end.min((number + 1) << 32);
        }
        Ok(())
    }
}
