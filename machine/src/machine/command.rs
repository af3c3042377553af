//! Runs one command in the shell: relays its streams, and ends it if it must.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_checkpoint::{Running, children, running};
use coppice_runtime::api::{Exec, Update};
use coppice_trace::{AnyId, Event, LogFailure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::Errno;

use super::shell::Shell;
use super::streams::{Feed, Stream, open};
use super::{Machine, shell};
use crate::caller::Caller;
use crate::events::EventLog;
use crate::helper::{LoneCommand, ToInit};
use crate::init::Init;
use crate::pty::Pty;
use crate::recording::Recording;
use crate::wakeup::is_readable;

/// After being told to end, a command has this long to tidy up, and the shell this long to come back.
const GRACE: Duration = Duration::from_millis(500);
const SHELL_GRACE: Duration = Duration::from_secs(3);
/// How often to look whether a client that is behind has caught up.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// More than the reads that a full terminal takes to empty.
const TERMINAL_BUFFERS: usize = 32;
const FILES: [&str; 4] = ["command", "stdin", "stdout", "stderr"];

/// What a command's streams lead to.
pub struct CommandIo {
    /// A pipe.
    pub input: Option<OwnedFd>,
    pub terminal: Option<Arc<Pty>>,
    pub output_limit: Option<u64>,
    /// Unless the branch's shell is to run it.
    pub lone: Option<LoneCommand>,
}

/// The shell that runs a command.
enum Runner<'a> {
    Persistent(&'a mut Shell),
    /// One of its own, with the pipe that its status comes through.
    Lone(i32, std::io::PipeReader),
}

impl Runner<'_> {
    fn pid(&self) -> i32 {
        match self {
            Self::Persistent(shell) => shell.pid,
            Self::Lone(pid, _) => *pid,
        }
    }

    /// Readable when it may have ended.
    fn news(&self) -> BorrowedFd<'_> {
        match self {
            Self::Persistent(shell) => shell.reports(),
            Self::Lone(_, status) => status.as_fd(),
        }
    }

    /// Once the command has ended: its status, and whether the persistent shell has ended with it.
    fn end(&mut self, init: &Init) -> Result<Option<(i32, bool)>> {
        match self {
            Self::Persistent(shell) => match shell.listen() {
                Some(status) => Ok(Some((status, false))),
                None => Ok(init.take_shell_exit()?.map(|status| (status, true))),
            },
            Self::Lone(_, pipe) if is_readable(&*pipe) => {
                let mut status = [0];
                pipe.read_exact(&mut status).context("the sandbox was killed from outside")?;
                Ok(Some((status[0].into(), false)))
            }
            Self::Lone(..) => Ok(None),
        }
    }
}

/// Why a command was ended, with the status that it then has.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Timeout = crate::spawned::TIMED_OUT as isize,
    TooMuchOutput = 125,
    Interrupt = shell::INTERRUPTED as isize,
}

/// What tells a command's processes from the others.
struct Family {
    shell: i32,
    /// The children of init and of those before it began, by their pids on the host.
    older: Vec<i32>,
    spares_children: bool,
}

/// How a command went.
pub struct Outcome {
    pub status: i32,
    pub ending: Option<Ending>,
    pub duration: Duration,
    /// Input, output and error.
    pub streams: [Recording; 3],
}

impl Machine {
    /// Runs a command to its end, and sends its output to the caller. It is ended early if the caller hangs up.
    pub fn run(&mut self, request: &Exec, io: CommandIo, caller: &dyn Caller, log: &EventLog) -> Result<Outcome> {
        self.notice_shell_exit(log)?;
        self.init.look_at_the_host_afresh()?;
        let mut shell = match self.shell.take() {
            None if io.lone.is_none() => Some(
                Shell::start(&self.init)
                    .inspect(|shell| log.record_and_publish(Event::ShellStarted { pid: shell.pid }))?,
            ),
            shell => shell,
        };
        let (command, timeout_ms, mark) =
            (request.command.clone(), request.timeout_ms, request.mark.clone().unwrap_or_default());
        log.record_and_publish(Event::Command {
            command,
            timeout_ms,
            interactive: io.terminal.is_some(),
            spares_children: request.spares_children,
            user: request.user.clone(),
            service: request.service.clone(),
            mark,
        });
        let ids = self.policy.ids();
        let stranger = io.lone.as_ref().and_then(|lone| lone.user.as_ref()).map(|user| AnyId::User(user.uid));
        if let Some(user) = stranger.filter(|user| ids.lacks(*user)) {
            log.record(Event::UserLacking { reason: format!("had a command try to become {}", ids.explain(user)) });
        }
        let outcome = self.run_in(shell.as_mut(), request, io, caller);
        for name in FILES {
            match rustix::fs::unlinkat(&self.control, name, AtFlags::empty()) {
                Err(Errno::NOENT) => {}
                removed => removed.or_warn("remove a command's file"),
            }
        }
        match outcome {
            Ok((outcome, true)) => {
                log.record(Event::ShellExited { status: outcome.status });
                Ok(outcome)
            }
            other => {
                self.shell = shell;
                other.map(|(outcome, _)| outcome)
            }
        }
    }

    /// Also tells whether the shell has ended.
    fn run_in(
        &mut self,
        shell: Option<&mut Shell>,
        request: &Exec,
        CommandIo { input, terminal, output_limit, lone }: CommandIo,
        caller: &dyn Caller,
    ) -> Result<(Outcome, bool)> {
        File::from(open(&self.control, "command", OFlags::WRONLY | OFlags::CREATE)?)
            .write_all(request.command.bytes())?;
        let master = || terminal.as_ref().map(|terminal| terminal.master.try_clone()).transpose();
        let mut streams = [
            match master()? {
                Some(master) => Stream::new(master, |data| Update::Stdout { data })?,
                None => Stream::fifo(&self.control, "stdout", |data| Update::Stdout { data })?,
            },
            Stream::fifo(&self.control, "stderr", |data| Update::Stderr { data })?,
        ];
        let has_input = input.is_some();
        let mut feed = Feed::new(&self.control, input, master()?)?;
        let hung_up = caller.hung_up().fd()?;
        let older: Vec<i32> =
            children(self.init.pid).into_iter().flat_map(|pid| children(pid).into_iter().chain([pid])).collect();

        let start = Instant::now();
        let deadline = request.timeout_ms.and_then(|timeout| start.checked_add(Duration::from_millis(timeout)));

        let mut runner = match lone {
            Some(lone) => self.start_lone(LoneCommand { has_input, ..lone }, &mut feed)?,
            None => {
                let shell = shell.context("it has no shell")?;
                if !self.policy.granted.env.is_empty() {
                    shell.read_variables();
                }
                shell.begin(has_input, terminal.as_ref().map(|terminal| &*terminal.path));
                Runner::Persistent(shell)
            }
        };
        let family = Family { shell: runner.pid(), older, spares_children: request.spares_children };
        // Since when the command is being ended, and why.
        let mut ending: Option<(Instant, Ending)> = None;
        let (status, has_exited) = loop {
            let mut timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if ending.is_some() || feed.is_connecting() {
                timeout = Some(Duration::from_micros(if ending.is_some() { 20_000 } else { 200 }));
            }
            // Output then waits in its pipes, as it would for a pager, while all else goes on.
            let has_room = caller.has_room();
            if !has_room {
                timeout = Some(timeout.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL));
            }
            let pipes = streams.iter().filter(|_| has_room).filter_map(|stream| stream.pipe.as_ref().map(AsFd::as_fd));
            let of_init = matches!(runner, Runner::Persistent(_)).then(|| self.init.news());
            let waited = pipes.chain([runner.news()]).chain(of_init).chain(ending.is_none().then(|| hung_up.as_fd()));
            let mut polled: Vec<_> =
                waited.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).chain(feed.awaited()).collect();
            match poll(&mut polled, timeout.and_then(|timeout| timeout.try_into().ok()).as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno).context("waiting for the command"),
            }

            let end = runner.end(&self.init)?;
            // A shell that is to abandon its command can't while it is blocked in a write.
            if has_room || end.is_some() || ending.is_some() {
                streams.iter_mut().try_for_each(|stream| stream.relay(caller))?;
            }
            if let Some(end) = end {
                break end;
            }
            feed.advance(&self.control);
            let is_overdue = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            let is_too_much =
                output_limit.is_some_and(|most| streams.iter().map(Stream::bytes_so_far).sum::<u64>() > most);
            let causes = [
                (is_overdue, Ending::Timeout),
                (is_too_much, Ending::TooMuchOutput),
                (caller.hung_up().is_set(), Ending::Interrupt),
            ];
            if let Some((_, cause)) = causes.into_iter().find(|(holds, _)| *holds) {
                self.end_command(&mut runner, ending.map(|(since, _)| since.elapsed()), &family, &streams)?;
                ending.get_or_insert((Instant::now(), cause));
            }
        };
        if let Runner::Persistent(shell) = runner
            && has_exited
        {
            shell.listen();
            streams[0].pass_on(std::mem::take(&mut shell.stray), caller);
        }
        if ending.is_some() {
            self.await_stragglers(&family, &streams)?;
        }

        if terminal.is_some() {
            // A terminal hands its output over a little at a time.
            (0..TERMINAL_BUFFERS).try_for_each(|_| streams[0].relay(caller))?;
            streams[0].pipe = None;
        }

        let [stdout, stderr] = streams
            .map(|stream| stream.pipe.map_or(Ok(()), |pipe| self.background.add(pipe)).map(|()| stream.recording));
        let ending = ending.map(|(_, cause)| cause);
        let status = ending.map_or(status, |cause| cause as i32);
        Ok((
            Outcome { status, ending, duration: start.elapsed(), streams: [feed.recording, stdout?, stderr?] },
            has_exited,
        ))
    }

    fn start_lone<'a>(&self, lone: LoneCommand, feed: &mut Feed) -> Result<Runner<'a>> {
        // With no writer yet, the command would take its input for ended.
        let _reader = lone.has_input.then(|| open(&self.control, "stdin", OFlags::RDONLY)).transpose()?;
        feed.advance(&self.control);
        let (status, theirs) = std::io::pipe()?;
        let pid = self.init.ask_for_pid(&ToInit::StartCommand(lone), &[theirs.as_fd()])?;
        Ok(Runner::Lone(pid, status))
    }

    /// One round of ending a command. `since` is the time since the first round.
    fn end_command(
        &self,
        runner: &mut Runner,
        since: Option<Duration>,
        family: &Family,
        streams: &[Stream],
    ) -> Result<()> {
        let signal = |pids, signal| self.init.handle.signal(pids, signal);
        let own = || self.processes_of_command(family, streams);
        let Runner::Persistent(shell) = runner else {
            // They are listed first, since they are found through the shell.
            let all = || [vec![family.shell], own()].concat();
            return match since {
                None => signal(all(), libc::SIGTERM),
                Some(since) if since > GRACE => signal(all(), libc::SIGKILL),
                Some(_) => Ok(()),
            };
        };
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
    fn await_stragglers(&self, family: &Family, streams: &[Stream]) -> Result<()> {
        let start = Instant::now();
        while let pids @ [_, ..] = &self.processes_of_command(family, streams)[..]
            && start.elapsed() < SHELL_GRACE
        {
            if start.elapsed() > GRACE {
                self.init.handle.signal(pids.to_vec(), libc::SIGKILL)?;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// The shell's new children. Unless they are spared, also new orphans that still write to the command's streams, and all
    /// under any of those.
    fn processes_of_command(&self, family: &Family, streams: &[Stream]) -> Vec<i32> {
        let Family { shell, ref older, spares_children } = *family;
        let writes_to_us = |process: &Running| {
            let mut outputs = [1, 2]
                .into_iter()
                .filter_map(|fd| rustix::fs::stat(format!("/proc/{}/fd/{fd}", process.host_pid)).ok());
            outputs.any(|stat| streams.iter().any(|stream| stream.identity == (stat.st_dev, stat.st_ino)))
        };
        let mut own = Vec::new();
        for process in running(self.init.pid).iter().filter(|process| process.pid != shell && process.state != 'Z') {
            let is_new = !older.contains(&process.host_pid);
            let is_descendant =
                || own.contains(&process.parent) || is_new && process.parent == 1 && writes_to_us(process);
            if is_new && process.parent == shell || !spares_children && is_descendant() {
                own.push(process.pid);
            }
        }
        own
    }
}
