//! The commands that run side by side in a machine. Each is a child of init, with a thread that moves its bytes.
//!
//! A capture holds the table's lock until it is committed, so each byte is either in a commit or still in a pipe. The pipes
//! and the commands' notes are lent to the process image, and so a fork has them. The history keeps their output.

mod command;
mod followers;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
pub(crate) use command::TIMED_OUT;
use command::{Command, Note};
use coppice_runtime::Error;
use coppice_runtime::api::Size;
use coppice_trace::spawned::{Sent, Spawned};
use coppice_trace::{Event, LogFailure, Writer, codec};
pub use followers::{Follower, Followers, Pause};
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};
use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};

use crate::drain::Background;
use crate::events::EventLog;
use crate::helper::{Program, ToInit};
use crate::host_threads::HostThreads;
use crate::init::{EXIT_TIMEOUT, InitHandle};
use crate::recording::Recording;
use crate::stdio::{End, Stdio};
use crate::wakeup::is_readable_within;

const MAX_RUNNING: usize = 1024;
/// With more input unread than this, a client's waits.
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// How often to look whether followers that are behind have caught up.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Tells these notes from the others of a process image.
const NOTE_PREFIX: &[u8] = b"spawned\0";

/// The note of one descriptor that is lent.
#[derive(Serialize, Deserialize)]
enum Lent {
    /// It comes before the command's ends, and its descriptor only carries it. The note is JSON.
    Command {
        note: String,
        unsent: Vec<u8>,
    },
    End(End),
}

/// What a branch gives its machine's commands.
#[derive(Clone)]
pub struct SpawnedContext {
    pub log: Arc<EventLog>,
    pub followers: Arc<Followers>,
    /// Is called with a command's id once that has exited, on its thread and under no lock.
    pub on_exit: Arc<dyn Fn(&str) + Send + Sync>,
}

#[derive(Default)]
enum Link {
    /// The machine's branch hasn't set it going yet.
    #[default]
    Waiting,
    Open(SpawnedContext),
    /// A commit has it whole, and it is about to end.
    Saved,
    Gone,
}

pub struct Table {
    /// Those that run, and those whose last bytes no commit has.
    commands: Vec<Command>,
    link: Link,
    init: InitHandle,
    background: Background,
    /// When a command last started, was sent something, or exited.
    last_active: Instant,
}

#[derive(Clone)]
pub struct SpawnedCommands {
    table: Arc<Mutex<Table>>,
    threads: HostThreads,
}

impl Table {
    fn context(&self) -> Result<SpawnedContext> {
        if let Link::Open(context) = &self.link { Ok(context.clone()) } else { bail!("the sandbox has ended") }
    }

    fn running(&mut self, id: &str) -> Result<&mut Command> {
        let found = self.commands.iter_mut().find(|it| it.spawned.id == id && !it.has_exited);
        Ok(found.ok_or_else(|| Error::not_found(format!("no command {id} is running")))?)
    }

    fn newest_pid(&self) -> i32 {
        self.commands.last().map_or(0, |command| command.spawned.pid)
    }

    /// Records a command's exit if init tells of it in time. What its jobs print from now on is background output.
    fn notice_exit(&mut self, id: &str, timeout: Duration) -> Result<()> {
        let (SpawnedContext { log, followers, .. }, init) = (self.context()?, self.init.clone());
        let command = self.running(id)?;
        let Some(exit) = command.exit.clone() else { return Ok(()) };
        if !is_readable_within(&exit, timeout) {
            return Ok(());
        }
        let mut status = [0];
        ensure!(rustix::io::read(&exit, &mut status)? == 1, "the sandbox was killed from outside");
        let exited = command.finish(status[0].into(), &followers, &init);
        command.stdio.close().into_iter().for_each(|pipe| self.background.add(pipe).or_warn("drain a pipe"));
        self.last_active = Instant::now();
        log.record_and_publish(Event::Exited(exited.clone()));
        followers.pause(Some(id), &Pause::Exited(exited));
        Ok(())
    }
}

impl SpawnedCommands {
    /// Takes those that a capture lent out of the descriptors that a restore has handed back. `pids` are the image's.
    pub(crate) fn restore(
        (init, threads, background): (InitHandle, HostThreads, Background),
        lent: &mut Vec<(Vec<u8>, OwnedFd)>,
        pids: &[i32],
    ) -> Result<Self> {
        let mut commands = Vec::new();
        for (note, fd) in lent.extract_if(.., |(note, _)| note.starts_with(NOTE_PREFIX)) {
            match codec::unpack("a command's note", &note[NOTE_PREFIX.len()..])? {
                Lent::Command { note, unsent } => {
                    commands.push(Command::restored(serde_json::from_str::<Note>(&note)?, unsent))
                }
                Lent::End(end) => commands.last_mut().context("a stream has no command")?.stdio.add(end, fd)?,
            }
        }
        // These ended during the capture, whose commit has all that they printed.
        for mut ended in commands.extract_if(.., |command| !pids.contains(&command.spawned.pid)) {
            ended.relay_all(&Followers::default());
            ended.stdio.close().into_iter().try_for_each(|pipe| background.add(pipe))?;
        }
        let table = Table { commands, link: Link::Waiting, init, background, last_active: Instant::now() };
        Ok(Self { table: Mutex::new(table).into(), threads })
    }

    /// Call this before the processes are let go, so that init misses no exit.
    pub(crate) fn await_exits(&self) -> Result<()> {
        let Table { commands, init, .. } = &mut *self.table.lock();
        for command in commands {
            let (ours, theirs) = std::io::pipe()?;
            init.send(&ToInit::Watch(command.spawned.pid), &[theirs.as_fd()])?;
            command.exit = Some(Arc::new(ours.into()));
            command.start_clock();
        }
        Ok(())
    }

    /// Starts to move the restored commands' bytes.
    pub fn set_going(&self, context: SpawnedContext) {
        let mut table = self.table.lock();
        table.link = Link::Open(context);
        table.commands.iter().for_each(|command| self.start_pump(command.spawned.id.clone()));
    }

    fn start_pump(&self, id: String) {
        let this = self.clone();
        self.threads.spawn("command", move || {
            let context = this.table.lock().context();
            let Ok(context) = context else { return };
            match this.pump(&id, &context.followers) {
                Ok(true) => (context.on_exit)(&id),
                Ok(false) => {}
                Err(error) => {
                    tracing::debug!("lost a command: {error:#}");
                    context.followers.pause(Some(&id), &Pause::Lost);
                }
            }
        });
    }

    /// Returns whether the command has exited. Otherwise its machine has ended.
    fn pump(&self, id: &str, followers: &Followers) -> Result<bool> {
        loop {
            let mut table = self.table.lock();
            let (Link::Open(_), init) = (&table.link, table.init.clone()) else { return Ok(false) };

            let Ok(command) = table.running(id) else { return Ok(true) };
            command.news.clear();
            command.stdio.send();
            // Output then waits in its pipes, as it would for a pager.
            let has_room = followers.have_room(id);
            if has_room {
                command.relay(followers);
            }
            let (timeout, exit) = match command.time_to_linger() {
                Some(Duration::ZERO) => return table.notice_exit(id, EXIT_TIMEOUT).map(|()| true),
                Some(left) => (Some(left), None),
                None => (command.keep_time(&init), command.exit.clone()),
            };
            let timeout = timeout.into_iter().chain((!has_room).then_some(POLL_INTERVAL)).min();
            let exit = exit.map(|exit| (exit as Arc<dyn AsFd + Send + Sync>, PollFlags::IN));
            let (interests, news) =
                (Vec::from_iter(command.stdio.interests(has_room).chain(exit)), command.news.clone());
            parking_lot::MutexGuard::unlock_fair(table);
            let polled = interests.iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd.as_fd(), *flags));
            news.wait(&Vec::from_iter(polled), timeout)?;
        }
    }

    /// Starts a command, and records that with its pid. No capture may be under way.
    pub fn spawn(&self, mut spawned: Spawned, program: Program) -> Result<(Spawned, Arc<Follower>)> {
        let init = self.table.lock().init.clone();
        if self.list().len() >= MAX_RUNNING {
            bail!(Error::conflict(format!("a branch can run {MAX_RUNNING} commands at once")));
        }
        let (mut stdio, variables) = (Stdio::default(), serde_json::to_vec(&program.own_variables)?);
        let theirs = stdio.open(init.pid, spawned.terminal.map(|(rows, columns)| Size { rows, columns }))?;
        stdio.is_input_open = spawned.has_input || spawned.terminal.is_some();
        stdio.send();
        let (pid, exit) = init.start(&ToInit::Spawn(program), &theirs.each_ref().map(AsFd::as_fd))?;
        drop(theirs);
        spawned.pid = pid;

        let mut table = self.table.lock();
        let quiet = std::mem::replace(&mut table.last_active, Instant::now()).elapsed();
        spawned.after_ms = if table.commands.iter().all(|it| it.has_exited) { 0 } else { quiet.as_millis() as u64 };
        let mut command = Command::new(spawned.clone(), stdio);
        command.exit = Some(exit.into());
        command.traffic.variables = (!spawned.variables.is_empty()).then_some(variables);
        let SpawnedContext { log, followers, .. } = table.context()?;
        log.record_and_publish(Event::Spawned(spawned.clone()));
        table.commands.push(command);
        self.start_pump(spawned.id.clone());
        let follower = followers.add(&spawned.id);
        Ok((spawned, follower))
    }

    /// Those that are running.
    pub fn list(&self) -> Vec<Spawned> {
        self.table.lock().commands.iter().filter(|it| !it.has_exited).map(|it| it.spawned.clone()).collect()
    }

    /// What a command has printed that no commit has. If it is running, a follower gets the rest.
    pub fn follow(&self, id: &str) -> Result<([Recording; 2], Option<Arc<Follower>>)> {
        let table = self.table.lock();
        let Some(command) = table.commands.iter().find(|it| it.spawned.id == id) else { return Ok(Default::default()) };
        let ([_, output, errors], followers) = (command.traffic.streams.clone(), table.context()?.followers);
        Ok(([output, errors], (!command.has_exited).then(|| followers.add(id))))
    }

    /// Returns false, and does nothing, while the command has too much input unread.
    pub fn send(&self, id: &str, sent: Sent, input: &[u8]) -> Result<bool> {
        let mut table = self.table.lock();
        let sent = Sent { newest_pid: table.newest_pid(), ..sent };
        table.last_active = Instant::now();
        let (init, command) = (table.init.clone(), table.running(id)?);
        let has_room = input.is_empty() || command.stdio.unsent.len() < MAX_UNSENT_BYTES;
        if has_room { command.send(sent, input, &init).map(|()| true) } else { Ok(false) }
    }

    /// Ends a command as its timeout would. A replay sees a `SIGKILL`.
    pub fn end(&self, id: &str) {
        let mut table = self.table.lock();
        let init = table.init.clone();
        if let Ok(command) = table.running(id) {
            command.end(false, &init);
        }
    }

    /// How many bytes a command has printed in all, while it is running.
    pub fn printed(&self, id: &str) -> Option<u64> {
        self.table.lock().running(id).ok().map(|command| command.printed())
    }

    /// Whether one would be ended at some time, which stands still in the store.
    pub fn have_a_timeout(&self) -> bool {
        self.list().iter().any(|spawned| spawned.timeout_ms.is_some())
    }

    /// Whether one has been sent something since the last commit, which no process need have noticed.
    pub fn have_been_sent_more(&self) -> bool {
        self.table.lock().commands.iter().any(|command| !command.traffic.sent.is_empty())
    }

    /// Call this as the machine ends.
    pub(crate) fn close(&self) {
        let mut table = self.table.lock();
        if let Link::Open(context) = std::mem::replace(&mut table.link, Link::Gone) {
            context.followers.pause(None, &Pause::Lost);
        }
        table.commands.drain(..).for_each(|command| command.news.set());
    }

    pub(crate) fn hold_still(&self) -> HeldCommands {
        let mut table = self.table.lock_arc();
        if let Ok(SpawnedContext { followers, .. }) = table.context() {
            // So that a step has what was printed before it, unless a follower is behind.
            let unblocked = table.commands.iter_mut().filter(|it| followers.have_room(&it.spawned.id));
            unblocked.for_each(|command| command.relay_all(&followers));
        }
        HeldCommands(table)
    }
}

/// The commands during a capture, in which none of their bytes moves.
pub struct HeldCommands(ArcMutexGuard<RawMutex, Table>);

impl HeldCommands {
    /// `carrier` is any descriptor that a process image can hold.
    pub fn lend<'a>(&'a self, carrier: BorrowedFd<'a>) -> Result<Vec<(Vec<u8>, BorrowedFd<'a>)>> {
        let (mut lent, pack) = (Vec::new(), |lent: Lent| [NOTE_PREFIX, &codec::pack(&lent)].concat());
        for command in self.0.commands.iter().filter(|command| !command.has_exited) {
            let (note, unsent) = (serde_json::to_string(&command.note())?, command.stdio.unsent.clone());
            lent.push((pack(Lent::Command { note, unsent }), carrier));
            lent.extend(command.stdio.ends().map(|(end, fd)| (pack(Lent::End(end)), fd)));
        }
        Ok(lent)
    }

    pub fn is_empty(&self) -> bool {
        self.0.commands.is_empty()
    }

    /// Records the exits of those that a whole image lacks. Returns the events with the commands' streams.
    pub fn store(&mut self, pids: Option<&[i32]>, writer: &mut Writer) -> Result<Vec<Event>> {
        let is_gone = |it: &&Command| !it.has_exited && pids.is_some_and(|pids| !pids.contains(&it.spawned.pid));
        for id in Vec::from_iter(self.0.commands.iter().filter(is_gone).map(|it| it.spawned.id.clone())) {
            self.0.notice_exit(&id, EXIT_TIMEOUT)?;
        }
        self.0.commands.iter().filter_map(|command| command.store(writer).transpose()).collect()
    }

    /// A commit has what [`HeldCommands::store`] gave. If the machine `is_to_end`, no more moves.
    pub fn acknowledge(&mut self, is_to_end: bool) {
        self.0.commands.retain(|command| !command.has_exited);
        self.0.commands.iter_mut().for_each(|command| command.traffic = Default::default());
        if let (true, Ok(context)) = (is_to_end, self.0.context()) {
            context.followers.pause(None, &Pause::Suspended);
            self.0.link = Link::Saved;
        }
    }
}
