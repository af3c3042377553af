//! An agent's standard streams, with its screen and what no commit has of them yet.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use coppice_runtime::api::Size;
use coppice_trace::{Event, Writer};

use super::screen::Screen;
use crate::events::Subscribers;
use crate::pty::Pty;
use crate::recording::Recording;
use crate::stdio::{LAST_READS, Stdio};

/// With more input unread than this, a client's waits.
pub const MAX_UNSENT_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Console {
    pub(super) stdio: Stdio,
    pub terminal: Option<Size>,
    /// What the terminal shows.
    pub screen: Option<Screen>,
    /// What has passed through the streams since the last commit.
    pub(super) traffic: Traffic,
    pub subscribers: Arc<Subscribers>,
    pub last_printed: Option<Instant>,
}

pub struct Traffic {
    /// Input, output and error.
    streams: [Recording; 3],
    has_input_ended: bool,
    typing: Vec<(u64, u64)>,
    last_typed: Instant,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { streams: Default::default(), has_input_ended: false, typing: Vec::new(), last_typed: Instant::now() }
    }
}

impl Traffic {
    pub fn store(&self, writer: &mut Writer) -> Result<Option<Event>> {
        if !self.has_input_ended && self.streams.iter().all(|stream| stream.bytes.is_empty()) {
            return Ok(None);
        }
        let [stdin, stdout, stderr] = self.streams.each_ref().map(|stream| stream.store(writer));
        Ok(Some(Event::AgentStreams {
            stdin: stdin?,
            stdin_ended: self.has_input_ended,
            typing: self.typing.clone(),
            stdout: stdout?,
            stderr: stderr?,
        }))
    }

    pub fn append(&mut self, later: Self) {
        self.has_input_ended |= later.has_input_ended;
        self.typing.extend(later.typing);
        for (stream, later) in self.streams.iter_mut().zip(later.streams) {
            stream.add(&later.bytes);
            stream.omitted += later.omitted;
        }
    }
}

impl Console {
    pub fn has_room(&self) -> bool {
        self.stdio.unsent.len() < MAX_UNSENT_BYTES
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if self.stdio.is_input_open && !bytes.is_empty() {
            self.stdio.unsent.extend(bytes);
            self.traffic.streams[0].add(bytes);
            let gap = std::mem::replace(&mut self.traffic.last_typed, Instant::now()).elapsed();
            self.traffic.typing.extend(self.terminal.map(|_| (gap.as_millis() as u64, bytes.len() as u64)));
        }
    }

    /// A terminal's input never ends.
    pub fn end_input(&mut self) {
        if self.stdio.is_input_open && self.terminal.is_none() {
            (self.stdio.is_input_open, self.traffic.has_input_ended) = (false, true);
        }
    }

    /// When something was last typed or printed.
    pub(super) fn last_used(&self) -> Instant {
        self.last_printed.into_iter().fold(self.traffic.last_typed, Instant::max)
    }

    /// Whether its program takes each key as it comes, as one does that draws the whole screen.
    pub fn is_raw(&self) -> bool {
        self.stdio.master().is_some_and(Pty::is_raw)
    }

    /// Whether some program is ready for keys from its terminal, as a headless agent never is.
    pub(super) fn awaits_keys(&self) -> bool {
        self.stdio.unsent.is_empty() && (self.is_raw() || self.stdio.master().is_some_and(Pty::is_being_read))
    }

    /// What it has printed since the last commit, as output and as errors.
    pub fn recent(&self) -> [&[u8]; 2] {
        [&self.traffic.streams[1].bytes, &self.traffic.streams[2].bytes]
    }

    pub fn resize(&mut self, size: Size) -> Result<()> {
        self.terminal = self.terminal.and(Some(size));
        self.screen.iter_mut().for_each(|screen| screen.resize(size));
        self.stdio.master().map_or(Ok(()), |master| Pty::resize(master, size))
    }

    /// Passes on some of what it has printed. Returns whether there was any.
    pub(super) fn relay(&mut self) -> bool {
        let has_read = self.stdio.read(|end, data| {
            self.screen.iter_mut().for_each(|screen| screen.feed(&data));
            self.traffic.streams[end.stream()].add(&data);
            self.subscribers.tell(end.update(data));
        });
        self.last_printed = has_read.then(Instant::now).or(self.last_printed);
        has_read
    }

    pub(super) fn relay_all(&mut self) {
        (0..LAST_READS).all(|_| self.relay());
    }

    /// Returns the pipes that still have writers.
    pub(super) fn close(&mut self) -> Vec<OwnedFd> {
        self.relay_all();
        self.stdio.close()
    }
}
