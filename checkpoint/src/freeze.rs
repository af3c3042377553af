//! Stops every thread under a sandbox's init, and lets them go again.
//!
//! Parents stop before their children. A parent in `vfork` can't stop until its child has called `exec`, and
//! a stopped parent makes no more children, so the walk ends even while processes are forking.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coppice_trace::LogFailure;

use crate::arch::{self, Kept, Registers};
use crate::obstacle;
use crate::proc::{self, Fields};
use crate::script::Call;
use crate::sys::ptrace::{Stop, Ticker, Tracee};
use crate::waits::{self, Observed, Sleeper};

/// How long a thread may take to stop. One that is writing to a slow disk can't be interrupted.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// A stopped thread. Dropping it lets the thread go on with `registers` and `signal_mask`.
pub struct Task {
    pub tracee: Tracee,
    pub registers: Registers,
    pub signal_mask: u64,
    pub status: Fields,
    /// How long it had been waiting in a system call with a timeout.
    pub asleep: Option<Duration>,
    pub stopped_by: Option<i32>,
    /// Signals that were taken out of the way of injected calls.
    pub deferred: Vec<i32>,
    /// Whether it has mapped a page for us since it stopped.
    pub has_mapped: bool,
    #[cfg_attr(target_arch = "x86_64", expect(dead_code))]
    pub kept: Kept,
}

impl Task {
    /// Has a thread that is in a system call make another, and returns its result. Unlike a batch, this borrows no memory,
    /// so the process's other threads can go on running.
    pub fn make_call(&mut self, call: Call) -> Result<i64> {
        self.tracee.set_signal_mask(!0)?;
        self.tracee.set_registers(self.registers.calling(call.number, call.arguments))?;
        for _ in ["entry", "exit"] {
            self.run_to_call(Tracee::resume_until_call)?;
        }
        Ok(self.tracee.registers()?.result())
    }

    /// Resumes it, with its signals blocked, until it stops at either end of a system call.
    pub fn run_to_call(&mut self, resume: fn(Tracee) -> std::io::Result<()>) -> Result<()> {
        loop {
            resume(self.tracee)?;
            match next_stop(self.tracee).context("it didn't finish a call")? {
                Stop::Signal(libc::SIGTRAP) => return Ok(()),
                Stop::Signal(signal) => self.deferred.push(signal),
                Stop::Interrupted { .. } => {}
                Stop::Gone => bail!("it was killed"),
            }
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        // Each of these fails only if the thread was killed.
        arch::put_back(self).or_debug("restore a thread's registers");
        self.tracee.set_signal_mask(self.signal_mask).or_debug("restore a thread's signal mask");
        for signal in self.deferred.iter().filter_map(|signal| nix::sys::signal::Signal::try_from(*signal).ok()) {
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.tracee.0), signal)
                .or_debug("deliver a deferred signal");
        }
        self.tracee.detach().or_debug("detach from a thread");
    }
}

pub struct Member {
    pub host_pid: i32,
    pub pid: i32,
    pub name: String,
    pub host_parent: i32,
    /// The leader comes first, unless it has exited. A zombie has none.
    pub tasks: Vec<Task>,
    /// Why the process is not wholly stopped.
    pub trouble: Option<anyhow::Error>,
}

impl Member {
    /// A thread through which `/proc` shows the process. A leader that has exited shows nothing.
    pub fn window(&self) -> i32 {
        self.tasks.first().map_or(self.host_pid, |task| task.tracee.0)
    }
}

/// The thread's next stop, or `None` if it doesn't come.
pub fn next_stop(tracee: Tracee) -> Option<Stop> {
    let start = Instant::now();
    let _ticker = Ticker::start(Duration::from_millis(50));
    while start.elapsed() < STOP_TIMEOUT {
        // A leader's end isn't reported while its threads live.
        let ended = || proc::status(tracee.0).is_ok_and(|status| has_ended(&status)).then_some(Stop::Gone);
        if let Some(stop) = tracee.wait().or_else(ended) {
            return Some(stop);
        }
    }
    None
}

thread_local!(static IS_SHORT_LIVED: Cell<bool> = const { Cell::new(false) });

/// Promises that this thread ends soon, and makes no socket or process once it has captured. That spares starting
/// another for each capture and restore.
pub fn declare_thread_short_lived() {
    IS_SHORT_LIVED.set(true);
}

/// Runs `work` on a thread that then ends. That releases even the tracees that never stopped, and lets it enter the
/// sandbox's namespaces.
pub fn as_tracer<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    if IS_SHORT_LIVED.get() {
        return Ok(work());
    }
    std::thread::scope(|scope| {
        let tracer = std::thread::Builder::new().stack_size(32 << 20).spawn_scoped(scope, work)?;
        Ok(tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Attaches to a thread and tells it to stop.
type Seize<'a> = &'a dyn Fn(Tracee) -> std::io::Result<()>;

/// Stops all processes under `init`, and lists parents before children. Those in `stopped` are stopped already.
pub fn freeze(init: i32, stopped: Vec<Member>, seize: Seize) -> Vec<Member> {
    let mut members: Vec<Member> = Vec::new();
    let mut stopped: HashMap<_, _> = stopped.into_iter().map(|member| (member.host_pid, member)).collect();
    let mut seen = HashSet::new();
    let mut next = 0;
    let mut is_quiet = false;
    // A process that ends during the walk leaves its children to one that was already visited.
    loop {
        let (parent, threads) = match next {
            0 => (init, vec![init]),
            n => match members.get(n - 1) {
                Some(member) if member.trouble.is_some() => (member.host_pid, proc::threads(member.host_pid)),
                Some(member) => (member.host_pid, member.tasks.iter().map(|task| task.tracee.0).collect()),
                None if is_quiet => break,
                None => {
                    (next, is_quiet) = (0, true);
                    continue;
                }
            },
        };
        for child in threads.into_iter().flat_map(proc::children).filter(|child| seen.insert(*child)) {
            let known = stopped.remove(&child).map(|member| Member { host_parent: parent, ..member });
            members.extend(known.or_else(|| stop_process(child, parent, seize)));
            is_quiet = false;
        }
        next += 1;
    }
    members
}

fn has_ended(status: &Fields) -> bool {
    status.text("State").is_ok_and(|state| state.starts_with(['Z', 'X']))
}

/// `None` if the process is gone.
fn stop_process(host_pid: i32, host_parent: i32, seize: Seize) -> Option<Member> {
    let mut tasks = Vec::new();
    let trouble = stop_threads(host_pid, &mut tasks, seize).err();
    let ended;
    let status = match tasks.first() {
        Some(leader) if leader.tracee.0 == host_pid => &leader.status,
        _ => {
            ended = proc::status(host_pid).ok()?;
            &ended
        }
    };
    let (pid, name) = (status.number("NStgid").ok()?, status.text("Name").ok()?.to_owned());
    Some(Member { host_pid, pid, name, host_parent, tasks, trouble })
}

fn stop_threads(pid: i32, tasks: &mut Vec<Task>, seize: Seize) -> Result<()> {
    let mut seen = HashSet::new();
    loop {
        let mut stopping = Vec::new();
        let mut trouble = None;
        for tid in proc::threads(pid).into_iter().filter(|tid| seen.insert(*tid)) {
            let tracee = Tracee(tid);
            let observed = waits::observe(tid);
            match seize(tracee) {
                Ok(()) => stopping.push((tracee, observed)),
                Err(error) => match proc::status(tid) {
                    Ok(status) if !has_ended(&status) => {
                        trouble = Some(match status.number("TracerPid") {
                            Ok(0) | Err(_) => obstacle::passing(format!("refused to be stopped: {error}")),
                            Ok(_) => obstacle::lasting("was being traced by a debugger"),
                        });
                    }
                    _ => {}
                },
            }
        }
        if stopping.is_empty() {
            return trouble.map_or(Ok(()), Err);
        }
        // The leader goes last: if the process is ending, its end is reported only after its threads'.
        for (tracee, observed) in stopping.into_iter().rev() {
            match await_stop(tracee, observed) {
                Ok(task) => tasks.extend(task),
                Err(error) => trouble = Some(error),
            }
        }
        tasks.sort_by_key(|task| (task.tracee.0 != pid, task.tracee.0));
        if let Some(trouble) = trouble {
            return Err(trouble);
        }
        if let [only] = &tasks[..]
            && only.status.number("Threads").ok() == Some(1)
        {
            return Ok(());
        }
    }
}

/// `None` if the thread ended instead.
pub fn await_stop(tracee: Tracee, Observed { call, sleeper }: Observed) -> Result<Option<Task>> {
    let stopped_by = loop {
        match next_stop(tracee) {
            Some(Stop::Interrupted { by_job_control }) => break by_job_control,
            // The signal came first, so it is delivered first.
            Some(Stop::Signal(signal)) => drop(tracee.interrupt().and_then(|()| tracee.resume(signal))),
            Some(Stop::Gone) => return Ok(None),
            None => bail!(obstacle::lasting(format!("didn't stop within {} seconds", STOP_TIMEOUT.as_secs()))),
        }
    };
    let asleep = sleeper.and_then(Sleeper::asleep);
    let read = || -> Result<Task> {
        let (registers, signal_mask, status) = (tracee.registers()?, tracee.signal_mask()?, proc::status(tracee.0)?);
        let (deferred, has_mapped, kept) = Default::default();
        let mut task = Task { tracee, registers, signal_mask, status, asleep, stopped_by, deferred, has_mapped, kept };
        arch::take_over(&mut task, call.as_deref()).map(|()| task)
    };
    read().map(Some).context(obstacle::Obstacle { reason: "was killed as it stopped".into(), is_passing: true })
}
