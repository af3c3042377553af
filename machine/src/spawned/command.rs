//! One spawned command: its streams, its clock, and what no commit has of it yet.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_runtime::Error;
use coppice_runtime::api::Size;
use coppice_trace::spawned::{Exited, Sent, Spawned};
use coppice_trace::{Content, Event, LogFailure, OsText, Writer};
use serde::{Deserialize, Serialize};

use super::Followers;
use crate::init::InitHandle;
use crate::pty::Pty;
use crate::recording::Recording;
use crate::stdio::{LAST_READS, Stdio};
use crate::wakeup::Wakeup;

/// After being told to end, a command has this long to tidy up.
const GRACE: Duration = Duration::from_millis(500);
/// The status of a command whose time ran out, as `timeout` gives it.
pub const TIMED_OUT: i32 = 124;
/// How long a command's children may go on printing after it has exited, as under `docker exec`. One may be its `tee`.
const LINGER: Duration = Duration::from_secs(2);
/// So much of a command's line is in the event of its exit.
const BRIEF_BYTES: usize = 200;

/// What a process image has of a command, beside its streams.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub spawned: Spawned,
    age: Duration,
    /// Its age when it was last sent something.
    last_sent: Duration,
    printed: u64,
    is_input_open: bool,
}

#[derive(Default)]
pub struct Traffic {
    /// Its variables as JSON, until a commit has them.
    pub variables: Option<Vec<u8>>,
    /// Input, output and error.
    pub streams: [Recording; 3],
    pub sent: Vec<Sent>,
}

/// How a command is being ended.
struct Ending {
    since: Instant,
    /// Its processes, by their pids inside. They are listed first, since they are found through their parents.
    pids: Vec<i32>,
    is_timeout: bool,
}

pub struct Command {
    pub spawned: Spawned,
    pub stdio: Stdio,
    /// Through which init sends its status, from when its machine runs until it has ended.
    pub exit: Option<Arc<OwnedFd>>,
    pub has_exited: bool,
    pub traffic: Traffic,
    /// Has its thread look at it again.
    pub news: Arc<Wakeup>,
    /// Its age when its clock was last started, and when that was.
    clock: (Duration, Instant),
    last_sent: Duration,
    printed: u64,
    ending: Option<Ending>,
    /// When its first process was found to have ended.
    exited_at: Option<Instant>,
}

impl Command {
    pub fn new(spawned: Spawned, stdio: Stdio) -> Self {
        let (exit, has_exited, traffic, news, last_sent, printed, ending, exited_at) = Default::default();
        let clock = (Duration::ZERO, Instant::now());
        Self { spawned, stdio, exit, has_exited, traffic, news, clock, last_sent, printed, ending, exited_at }
    }

    pub fn restored(Note { spawned, age, last_sent, printed, is_input_open }: Note, unsent: Vec<u8>) -> Self {
        let mut command = Self::new(spawned, Stdio::default());
        (command.stdio.unsent, command.stdio.is_input_open) = (unsent, is_input_open);
        Self { clock: (age, Instant::now()), last_sent, printed, ..command }
    }

    pub fn note(&self) -> Note {
        let Self { last_sent, printed, .. } = *self;
        Note {
            spawned: self.spawned.clone(),
            age: self.age(),
            last_sent,
            printed,
            is_input_open: self.stdio.is_input_open,
        }
    }

    /// For one that was restored, and has stood still since.
    pub fn start_clock(&mut self) {
        self.clock.1 = Instant::now();
    }

    fn age(&self) -> Duration {
        self.clock.0 + self.clock.1.elapsed()
    }

    pub fn printed(&self) -> u64 {
        self.printed
    }

    /// Passes on some of what it has printed. Returns whether there was any.
    pub fn relay(&mut self, followers: &Followers) -> bool {
        self.stdio.read(|end, data| {
            let bytes = data.len();
            self.printed += bytes as u64;
            self.traffic.streams[end.stream()].add(&data);
            followers.tell(&self.spawned.id, &end.update(data), bytes);
        })
    }

    pub fn relay_all(&mut self, followers: &Followers) {
        (0..LAST_READS).all(|_| self.relay(followers));
    }

    /// Does what a client has sent, and records it. The record's `after_ms`, `printed` and `input` are filled in here.
    pub fn send(&mut self, sent: Sent, input: &[u8], init: &InitHandle) -> Result<()> {
        let Spawned { id, pid, .. } = &self.spawned;
        if (sent.ends_input || sent.size.is_some()) && sent.size.is_some() != self.stdio.master().is_some() {
            let fault = if sent.size.is_some() { "has no terminal" } else { "has a terminal, whose input Ctrl-D ends" };
            bail!(Error::conflict(format!("the command {id} {fault}")));
        }
        if !input.is_empty() && !self.stdio.is_input_open {
            bail!(Error::conflict(format!("the input of the command {id} is closed")).with_errno(libc::EPIPE));
        }
        if let Some((master, (rows, columns))) = self.stdio.master().zip(sent.size) {
            Pty::resize(master, Size { rows, columns })?;
        }
        self.stdio.unsent.extend(input);
        self.stdio.is_input_open &= !sent.ends_input || self.stdio.master().is_some();
        self.stdio.send();
        sent.signal.map(|signal| init.signal(vec![-pid], signal)).transpose()?;
        self.note_sent(sent, input);
        Ok(())
    }

    fn note_sent(&mut self, sent: Sent, input: &[u8]) {
        let age = self.age();
        let after_ms = (age - std::mem::replace(&mut self.last_sent, age)).as_millis() as u64;
        self.traffic.streams[0].add(input);
        self.traffic.sent.push(Sent { after_ms, printed: self.printed, input: input.len() as u64, ..sent });
        self.news.set();
    }

    /// Tells its process group and all its descendants to end. [`Command::keep_time`] later kills them.
    pub fn end(&mut self, is_timeout: bool, init: &InitHandle) {
        if self.ending.is_none() {
            let pids = self.family(init, Vec::new());
            init.signal(pids.clone(), libc::SIGTERM).or_debug("end a command");
            if !is_timeout {
                self.note_sent(Sent { signal: Some(libc::SIGKILL), ..Sent::default() }, &[]);
            }
            self.ending = Some(Ending { since: Instant::now(), pids, is_timeout });
            self.news.set();
        }
    }

    /// Those of `known` that live, its process group, and all under any of those.
    fn family(&self, init: &InitHandle, known: Vec<i32>) -> Vec<i32> {
        let mut own = Vec::new();
        for process in coppice_checkpoint::running(init.pid).iter().filter(|process| process.state != 'Z') {
            if process.group == self.spawned.pid || known.contains(&process.pid) || own.contains(&process.parent) {
                own.push(process.pid);
            }
        }
        own
    }

    /// Ends it if it is overdue. Returns how soon to call this again.
    pub fn keep_time(&mut self, init: &InitHandle) -> Option<Duration> {
        let left = self.spawned.timeout_ms.map(|timeout| Duration::from_millis(timeout).saturating_sub(self.age()));
        if left == Some(Duration::ZERO) {
            self.end(true, init);
        }
        let Some(Ending { since, .. }) = &self.ending else { return left };
        if since.elapsed() >= GRACE {
            self.kill_the_rest(init);
        }
        Some(GRACE / 10)
    }

    fn kill_the_rest(&self, init: &InitHandle) {
        if let Some(Ending { pids, .. }) = &self.ending {
            init.signal(self.family(init, pids.clone()), libc::SIGKILL).or_debug("kill a command");
        }
    }

    /// Once its first process has ended: how much longer to wait for the end of its output.
    pub fn time_to_linger(&mut self) -> Option<Duration> {
        let has_ended = |exit: &Arc<OwnedFd>| crate::wakeup::is_readable(exit);
        self.exited_at = self.exited_at.or_else(|| self.exit.as_ref().is_some_and(has_ended).then(Instant::now));
        let left = LINGER.saturating_sub(self.exited_at?.elapsed());
        Some(if self.ending.is_none() && self.stdio.has_writers() { left } else { Duration::ZERO })
    }

    /// Call this once its first process has ended.
    pub fn finish(&mut self, status: i32, followers: &Followers, init: &InitHandle) -> Exited {
        self.kill_the_rest(init);
        self.relay_all(followers);
        (self.exit, self.has_exited) = (None, true);
        self.news.set();
        let (Spawned { id, command, .. }, timed_out) = (&self.spawned, self.ending.iter().any(|it| it.is_timeout));
        let line = command.to_string();
        Exited {
            id: id.clone(),
            command: OsText::from(&line[..line.floor_char_boundary(BRIEF_BYTES)]),
            status: if timed_out { TIMED_OUT } else { status },
            timed_out,
            duration_us: self.age().as_micros() as u64,
        }
    }

    /// The event with what no commit has of it, if there is any.
    pub fn store(&self, writer: &mut Writer) -> Result<Option<Event>> {
        let Traffic { variables, streams, sent } = &self.traffic;
        if variables.is_none() && sent.is_empty() && streams.iter().all(|stream| stream.bytes.is_empty()) {
            return Ok(None);
        }
        let [stdin, stdout, stderr] = streams.each_ref().map(|stream| stream.store(writer));
        Ok(Some(Event::SpawnedStreams {
            id: self.spawned.id.clone(),
            variables: variables.as_ref().map(|json| Content::store(writer, json)).transpose()?,
            sent: sent.clone(),
            stdin: stdin?,
            stdout: stdout?,
            stderr: stderr?,
        }))
    }
}
