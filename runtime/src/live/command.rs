//! Runs one command in the shell: relays its streams, and ends it if it must.
//!
//! Each command gets FIFOs of its own, so that what an earlier job prints is never taken for its output.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_checkpoint::{Running, children, running};
use coppice_trace::{Content, Event, Output, Writer};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::Live;
use super::shell::{self, Shell};
use crate::api::{Exec, Update};
use crate::helper::ToInit;
use crate::runtime::Caller;

/// How much of each stream a step keeps. The client gets all of it.
const RECORDED_BYTES: usize = 16 << 20;
const TIMED_OUT: i32 = 124;
/// After being told to end, a command has this long to tidy up, and the shell this long to come back.
const GRACE: Duration = Duration::from_millis(500);
const SHELL_GRACE: Duration = Duration::from_secs(3);
const FILES: [&str; 4] = ["command", "stdin", "stdout", "stderr"];

#[derive(Default)]
pub struct Recording {
    pub bytes: Vec<u8>,
    pub omitted: u64,
}

impl Recording {
    fn add(&mut self, bytes: &[u8]) {
        let kept = bytes.len().min(RECORDED_BYTES - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..kept]);
        self.omitted += (bytes.len() - kept) as u64;
    }

    pub fn store(&self, writer: &mut Writer) -> Result<Output> {
        Ok(Output { content: Content::store(writer, &self.bytes)?, omitted: self.omitted })
    }
}

pub struct Outcome {
    pub status: i32,
    pub timed_out: bool,
    pub duration: Duration,
    /// Input, output and error.
    pub streams: [Recording; 3],
}

struct Stream {
    /// None once every writer has closed it.
    pipe: Option<OwnedFd>,
    identity: (u64, u64),
    recording: Recording,
    wrap: fn(Vec<u8>) -> Update,
}

impl Stream {
    /// Passes on what is there now, and no more: a background job may never stop printing.
    fn relay(&mut self, caller: &dyn Caller) -> Result<()> {
        let Some(pipe) = &self.pipe else { return Ok(()) };
        let mut data = vec![0; rustix::io::ioctl_fionread(pipe)? as usize];
        if !data.is_empty() {
            let count = rustix::io::read(pipe, &mut data)?;
            data.truncate(count);
        }
        let mut polled = [PollFd::new(pipe, PollFlags::IN)];
        poll(&mut polled, Some(&Default::default()))?;
        if polled[0].revents() == PollFlags::HUP {
            self.pipe = None;
        }
        self.pass_on(data, caller);
        Ok(())
    }

    fn pass_on(&mut self, data: Vec<u8>, caller: &dyn Caller) {
        if !data.is_empty() {
            self.recording.add(&data);
            caller.tell((self.wrap)(data));
        }
    }
}

/// The client's input on its way to the command.
#[derive(Default)]
struct Feed {
    /// None once there is no more to pass on.
    source: Option<OwnedFd>,
    /// Can't be opened until the shell has opened the other end.
    fifo: Option<OwnedFd>,
    unsent: Vec<u8>,
    recording: Recording,
}

impl Feed {
    fn awaited(&self) -> Option<PollFd<'_>> {
        let (source, fifo) = self.source.as_ref().zip(self.fifo.as_ref())?;
        Some(if self.unsent.is_empty() {
            PollFd::new(source, PollFlags::IN)
        } else {
            PollFd::new(fifo, PollFlags::OUT)
        })
    }

    fn is_connecting(&self) -> bool {
        self.source.is_some() && self.fifo.is_none()
    }

    fn advance(&mut self, control: &OwnedFd) {
        if self.is_connecting() {
            self.fifo = open(control, "stdin", OFlags::WRONLY).ok();
        }
        let (Some(source), Some(fifo)) = (&self.source, &self.fifo) else { return };
        let moved = if self.unsent.is_empty() {
            self.unsent.reserve(64 << 10);
            rustix::io::read(source, rustix::buffer::spare_capacity(&mut self.unsent))
        } else {
            rustix::io::write(fifo, &self.unsent)
                .inspect(|count| self.recording.add(self.unsent.drain(..*count).as_slice()))
        };
        if !matches!(moved, Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) {
            (self.source, self.fifo) = (None, None);
        }
    }
}

fn open(control: &OwnedFd, name: &str, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(control, name, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::from_raw_mode(0o444))
}

impl Live {
    /// `input` is a pipe. The command ends early if the caller hangs up.
    pub fn run(&mut self, request: &Exec, input: Option<OwnedFd>, caller: &dyn Caller) -> Result<Outcome> {
        self.notice_shell_exit()?;
        let mut shell = match self.shell.take() {
            Some(shell) => shell,
            None => {
                Shell::start(&self.init).inspect(|shell| self.events.push(Event::ShellStarted { pid: shell.pid }))?
            }
        };
        let outcome = self.run_in(&mut shell, request, input, caller);
        FILES.iter().for_each(|name| _ = rustix::fs::unlinkat(&self.control, *name, AtFlags::empty()));
        match outcome {
            Ok((outcome, true)) => {
                self.events.push(Event::ShellExited { status: outcome.status });
                Ok(outcome)
            }
            other => {
                self.shell = Some(shell);
                other.map(|(outcome, _)| outcome)
            }
        }
    }

    fn make_fifo(&self, name: &str) -> Result<()> {
        rustix::fs::mknodat(&self.control, name, FileType::Fifo, Mode::empty(), 0)?;
        // A program that has changed its user may open /dev/stdout again.
        Ok(rustix::fs::chmodat(&self.control, name, Mode::from_raw_mode(0o666), AtFlags::empty())?)
    }

    fn make_stream(&self, name: &str, wrap: fn(Vec<u8>) -> Update) -> Result<Stream> {
        self.make_fifo(name)?;
        let pipe = open(&self.control, name, OFlags::RDONLY)?;
        let stat = rustix::fs::fstat(&pipe)?;
        Ok(Stream { pipe: Some(pipe), identity: (stat.st_dev, stat.st_ino), recording: Recording::default(), wrap })
    }

    /// Also tells whether the shell has ended.
    fn run_in(
        &mut self,
        shell: &mut Shell,
        request: &Exec,
        input: Option<OwnedFd>,
        caller: &dyn Caller,
    ) -> Result<(Outcome, bool)> {
        File::from(open(&self.control, "command", OFlags::WRONLY | OFlags::CREATE)?)
            .write_all(request.command.bytes())?;
        let mut streams = [
            self.make_stream("stdout", |data| Update::Stdout { data })?,
            self.make_stream("stderr", |data| Update::Stderr { data })?,
        ];
        if let Some(input) = &input {
            rustix::fs::fcntl_setfl(input, OFlags::NONBLOCK)?;
            self.make_fifo("stdin")?;
        }
        let mut feed = Feed { source: input, ..Feed::default() };
        let bell = caller.hung_up().bell()?;
        let older: Vec<i32> =
            children(self.init.pid).into_iter().flat_map(|pid| children(pid).into_iter().chain([pid])).collect();

        let start = Instant::now();
        let deadline = request.timeout_ms.and_then(|timeout| start.checked_add(Duration::from_millis(timeout)));
        self.events.push(Event::Command { command: request.command.clone(), timeout_ms: request.timeout_ms });
        shell.begin(feed.source.is_some());
        // Since when the command is being ended, and with which status.
        let mut ending: Option<(Instant, i32)> = None;
        let (status, has_exited) = loop {
            let mut patience = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if ending.is_some() || feed.is_connecting() {
                patience = Some(Duration::from_micros(if ending.is_some() { 20_000 } else { 200 }));
            }
            let pipes = streams.iter().filter_map(|stream| stream.pipe.as_ref().map(AsFd::as_fd));
            let waited = pipes.chain([shell.reports(), self.init.news()]).chain(ending.is_none().then(|| bell.as_fd()));
            let mut polled: Vec<_> =
                waited.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).chain(feed.awaited()).collect();
            match poll(&mut polled, patience.and_then(|patience| patience.try_into().ok()).as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno).context("waiting for the command"),
            }

            let end = shell.listen().map(|status| (status, false));
            let end = if end.is_some() { end } else { self.init.take_shell_exit()?.map(|status| (status, true)) };
            streams.iter_mut().try_for_each(|stream| stream.relay(caller))?;
            if let Some(end) = end {
                break end;
            }
            feed.advance(&self.control);
            let is_overdue = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if ending.is_some() || is_overdue || caller.hung_up().has_rung() {
                self.end_command(shell, ending.map(|(since, _)| since.elapsed()), &older, &streams)?;
                ending.get_or_insert((Instant::now(), if is_overdue { TIMED_OUT } else { shell::INTERRUPTED }));
            }
        };
        if has_exited {
            shell.listen();
            streams[0].pass_on(std::mem::take(&mut shell.stray), caller);
        }
        if ending.is_some() {
            self.await_stragglers(shell.pid, &older, &streams)?;
        }

        let [stdout, stderr] = streams
            .map(|stream| stream.pipe.map_or(Ok(()), |pipe| self.background.add(pipe)).map(|()| stream.recording));
        let (status, timed_out) = ending.map_or((status, false), |(_, status)| (status, status == TIMED_OUT));
        Ok((
            Outcome { status, timed_out, duration: start.elapsed(), streams: [feed.recording, stdout?, stderr?] },
            has_exited,
        ))
    }

    /// One round of ending a command. `since` is the time since the first round.
    fn end_command(&self, shell: &mut Shell, since: Option<Duration>, older: &[i32], streams: &[Stream]) -> Result<()> {
        let signal = |pids, signal| self.init.send(&ToInit::Signal { pids, signal }, &[]);
        let pid = shell.pid;
        let own = || self.processes_of_command(pid, older, streams);
        match since {
            // The shell hears first, or it would go on to the rest of the command.
            None => signal(vec![shell.pid], shell::ABANDON).and_then(|()| signal(own(), libc::SIGTERM)),
            Some(since) if since > SHELL_GRACE => signal(vec![shell.pid], libc::SIGKILL),
            Some(since) if since > GRACE => {
                // Where bash itself is blocked, only this gets through. It may also discard the line that reports.
                let is_blocked_itself = own().is_empty();
                signal(own(), libc::SIGKILL)?;
                if is_blocked_itself {
                    signal(vec![shell.pid], libc::SIGINT)?;
                    shell.ask_if_done();
                }
                Ok(())
            }
            Some(_) => Ok(()),
        }
    }

    /// The shell doesn't wait for what the command put in the background.
    fn await_stragglers(&self, shell: i32, older: &[i32], streams: &[Stream]) -> Result<()> {
        let start = Instant::now();
        while let pids @ [_, ..] = &self.processes_of_command(shell, older, streams)[..]
            && start.elapsed() < SHELL_GRACE
        {
            if start.elapsed() > GRACE {
                self.init.send(&ToInit::Signal { pids: pids.to_vec(), signal: libc::SIGKILL }, &[])?;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// The shell's new children, new orphans that still write to the command's streams, and all under those.
    fn processes_of_command(&self, shell: i32, older: &[i32], streams: &[Stream]) -> Vec<i32> {
        let writes_to_us = |process: &Running| {
            let mut outputs = [1, 2]
                .into_iter()
                .filter_map(|fd| rustix::fs::stat(format!("/proc/{}/fd/{fd}", process.host_pid)).ok());
            outputs.any(|stat| streams.iter().any(|stream| stream.identity == (stat.st_dev, stat.st_ino)))
        };
        let mut own = Vec::new();
        for process in running(self.init.pid).iter().filter(|process| process.pid != shell && process.state != 'Z') {
            let is_new = !older.contains(&process.host_pid);
            if own.contains(&process.parent)
                || is_new && (process.parent == shell || process.parent == 1 && writes_to_us(process))
            {
                own.push(process.pid);
            }
        }
        own
    }
}
