//! Init's part in running a branch's services: it starts them in order, checks their health, and restarts them.
//!
//! A fork has a new init. So each service's pid is in a file beside its log, for as long as it is meant to run.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coppice_policy::{Condition, Policy, Restart, Service};
use coppice_sandbox::ServiceRoots;
use coppice_trace::LogFailure;

use super::launch;
use crate::sys;

const RESTART_DELAY: Duration = Duration::from_millis(500);
/// While the services start. Later there is no limit.
const MAX_RESTARTS: u32 = 60;
/// One without a health check is up once it has run for this long.
const SETTLING: Duration = Duration::from_millis(500);
/// More than the largest pipe holds. A service may never stop printing, so a reader has to.
const OUTPUT_BYTES: u64 = 2 << 20;
/// How much of the end of a log an error quotes.
const SHOWN_BYTES: u64 = 1500;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Running { pid: i32, since: Instant },
    Restarting { at: Instant },
    Exited { status: i32 },
}

#[derive(Clone, Copy)]
enum Probe {
    Due { at: Instant },
    Running { pid: i32, until: Instant },
    Passed,
}

struct Member<'a> {
    service: &'a Service,
    state: State,
    probe: Probe,
    failed_probes: u32,
    restarts: u32,
    /// The FIFO that it prints to. Its log itself would be emptied by each `>/dev/stderr`.
    output: Option<File>,
}

fn open_output(service: &Service) -> Result<File> {
    let path = service.folder().join("output");
    if !path.exists() {
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::empty())?;
        // A program that has changed its user may open /dev/stdout again.
        fs::set_permissions(&path, fs::Permissions::from_mode(0o666))?;
    }
    // With both ends, so that it never waits to be opened and never breaks.
    Ok(File::options().read(true).write(true).open(path)?)
}

pub struct Services<'a> {
    policy: &'a Policy,
    roots: ServiceRoots,
    pass: u64,
    /// Empty until the machine is started.
    members: Vec<Member<'a>>,
    is_starting: bool,
    /// When [`Services::advance`] was last called.
    advanced: Instant,
}

impl Member<'_> {
    fn meets(&self, condition: Condition) -> bool {
        match condition {
            Condition::ServiceStarted => self.state != State::Waiting,
            Condition::ServiceHealthy => self.state != State::Waiting && matches!(self.probe, Probe::Passed),
            Condition::ServiceCompletedSuccessfully => self.state == State::Exited { status: 0 },
        }
    }

    fn is_up(&self) -> bool {
        let is_settled = self.settles_at().is_none_or(|at| at <= Instant::now());
        is_settled
            && matches!((self.state, self.probe), (State::Running { .. }, Probe::Passed) | (State::Exited { .. }, _))
    }

    fn settles_at(&self) -> Option<Instant> {
        let State::Running { since, .. } = self.state else { return None };
        (self.service.health.is_none() && !self.service.program.is_empty()).then(|| since + SETTLING)
    }

    /// Adds what it has printed to its log, and then a line of ours. On a full disk that is lost, and the service goes on.
    fn write_log(&self, remark: &str) {
        let mut bytes = Vec::new();
        self.output.iter().for_each(|output| _ = output.take(OUTPUT_BYTES).read_to_end(&mut bytes));
        bytes.extend(remark.bytes());
        if !bytes.is_empty() {
            let log = File::options().append(true).create(true).open(self.service.folder().join("log"));
            log.and_then(|mut log| log.write_all(&bytes)).or_debug("write a service's log");
        }
    }

    fn is_in_start_period(&self) -> bool {
        let period = self.service.health.as_ref().map_or(0, |health| health.start_period_ms);
        matches!(self.state, State::Running { since, .. } if since.elapsed() < Duration::from_millis(period))
    }

    /// As in Docker, even the first comes only after an interval. A database may answer while it is still being set up.
    fn plan_probe(&mut self) {
        self.probe = self.service.health.as_ref().map_or(Probe::Passed, |health| {
            let interval = if self.is_in_start_period() { health.start_interval_ms } else { health.interval_ms };
            Probe::Due { at: Instant::now() + Duration::from_millis(interval) }
        });
    }

    fn end_of(&self, name: &str) -> String {
        let read = || {
            let (mut file, mut bytes) = (File::open(self.service.folder().join(name))?, Vec::new());
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(SHOWN_BYTES)))?;
            file.take(SHOWN_BYTES).read_to_end(&mut bytes).map(|_| bytes)
        };
        String::from_utf8_lossy(&read().unwrap_or_default()).trim_end().to_owned()
    }

    fn check(&self) -> Result<()> {
        let Service { name, health, .. } = self.service;
        let failure = match self.state {
            State::Exited { status: status @ 1.. } => format!("ended with status {status}"),
            _ if self.restarts > MAX_RESTARTS => format!("was restarted {MAX_RESTARTS} times"),
            _ if health.as_ref().is_some_and(|health| self.failed_probes >= health.retries) => {
                format!("is unhealthy, and its check printed {:?}", self.end_of("health"))
            }
            _ => return Ok(()),
        };
        bail!(format!("the service {name} {failure}\n{}", self.end_of("log")).trim_end().to_owned())
    }
}

impl<'a> Services<'a> {
    pub fn new(policy: &'a Policy, roots: ServiceRoots, pass: u64) -> Self {
        Self { policy, roots, pass, members: Vec::new(), is_starting: false, advanced: Instant::now() }
    }

    pub fn roots(&self) -> &ServiceRoots {
        &self.roots
    }

    /// Starts them `afresh`, or else takes over those that were restored.
    pub fn begin(&mut self, afresh: bool) {
        let found = |service: &Service| {
            let pid = fs::read_to_string(service.folder().join("pid")).ok().and_then(|text| text.parse().ok());
            match pid {
                Some(pid) if sys::is_child(pid) => State::Running { pid, since: Instant::now() },
                Some(_) if service.restart != Restart::No => State::Restarting { at: Instant::now() },
                _ => State::Exited { status: 0 },
            }
        };
        let member = |service| {
            let state = if afresh { State::Waiting } else { found(service) };
            let output = open_output(service).ok();
            output.iter().try_for_each(|it| rustix::io::ioctl_fionbio(it, true)).or_debug("read a service's output");
            Member { service, state, probe: Probe::Passed, failed_probes: 0, restarts: 0, output }
        };
        (self.members, self.is_starting) = (self.policy.services().iter().map(member).collect(), afresh);
    }

    pub fn note_exit(&mut self, ended: i32, status: i32) {
        for member in &mut self.members {
            if matches!(member.probe, Probe::Running { pid, .. } if pid == ended) {
                member.failed_probes += u32::from(status != 0 && !member.is_in_start_period());
                if status == 0 { member.probe = Probe::Passed } else { member.plan_probe() }
            }
            if matches!(member.state, State::Running { pid, .. } if pid == ended) {
                member.write_log(&if self.is_starting {
                    String::new()
                } else {
                    format!("coppice: it has ended with status {status}\n")
                });
                // A container ends with its first process. The main service's others are the branch's.
                if !member.service.is_main {
                    sys::kill(-ended, libc::SIGKILL);
                }
                member.state = match member.service.restart {
                    Restart::Always => State::Restarting { at: Instant::now() + RESTART_DELAY },
                    Restart::OnFailure if status != 0 => State::Restarting { at: Instant::now() + RESTART_DELAY },
                    _ => {
                        fs::remove_file(member.service.folder().join("pid")).or_debug("forget a service's pid");
                        State::Exited { status }
                    }
                };
            }
        }
    }

    /// When [`Services::advance`] has something to do, if no process ends before.
    pub fn next_due(&self) -> Option<Instant> {
        let due = |member: &Member| match (member.state, member.probe) {
            (State::Restarting { at }, _) => Some(at),
            (State::Running { .. }, Probe::Due { at } | Probe::Running { until: at, .. }) => Some(at),
            _ => None,
        };
        let settling =
            self.members.iter().filter_map(Member::settles_at).filter(|at| self.is_starting && *at > self.advanced);
        self.members.iter().filter_map(due).chain(settling).min()
    }

    /// Each is readable when [`Services::advance`] has something to add to a log.
    pub fn outputs(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.members.iter().filter_map(|member| member.output.as_ref().map(AsFd::as_fd))
    }

    /// Does what is due. It tells once that all are up, or why they can't be.
    pub fn advance(&mut self) -> Option<Result<()>> {
        self.advanced = Instant::now();
        self.members.iter().for_each(|member| member.write_log(""));
        let outcome = (0..self.members.len()).try_for_each(|index| self.advance_one(index));
        if !self.is_starting {
            outcome.or_debug("restart a service");
            return None;
        }
        let outcome = outcome.and_then(|()| self.members.iter().try_for_each(Member::check));
        if outcome.is_ok() && !self.members.iter().all(Member::is_up) {
            return self.check_waits().err().map(Err);
        }
        self.is_starting = false;
        Some(outcome.and_then(|()| self.raise_wall()))
    }

    /// Fails if a service waits for what one that has ended will never do.
    fn check_waits(&self) -> Result<()> {
        for Member { service, .. } in self.members.iter().filter(|it| it.state == State::Waiting) {
            for ended in self.members.iter().filter(|it| matches!(it.state, State::Exited { .. })) {
                if service.depends_on.get(&ended.service.name).is_some_and(|condition| !ended.meets(*condition)) {
                    let log = ended.end_of("log");
                    bail!("the service {} waits for {}, which has ended\n{log}", service.name, ended.service.name);
                }
            }
        }
        Ok(())
    }

    fn raise_wall(&mut self) -> Result<()> {
        self.roots.raise_wall(self.pass).and_then(|()| coppice_sandbox::give_up_privileges())
    }

    fn may_start(&self, index: usize) -> bool {
        let Service { depends_on, is_main, .. } = self.members[index].service;
        let is_met = |(name, condition): (&String, &Condition)| {
            self.members.iter().any(|other| other.service.name == *name && other.meets(*condition))
        };
        // A service that starts after the main one is on the main one's side of the wall. So the main one waits for all that
        // don't depend on it.
        let is_last = || self.members[..index].iter().all(|other| other.state != State::Waiting);
        depends_on.iter().all(is_met) && (!is_main || is_last())
    }

    fn advance_one(&mut self, index: usize) -> Result<()> {
        let (now, Member { service, state, probe, .. }) = (Instant::now(), &self.members[index]);
        let service = *service;
        match (*state, *probe, &service.health) {
            (State::Waiting, ..) if self.may_start(index) => self.start(index),
            (State::Restarting { at }, ..) if at <= now => {
                self.members[index].restarts += 1;
                self.members[index].state = State::Restarting { at: now + RESTART_DELAY };
                self.start(index)
            }
            (State::Running { .. }, Probe::Due { at }, Some(health)) if at <= now => {
                let output = File::create(service.folder().join("health"))?;
                output.set_permissions(fs::Permissions::from_mode(0o666))?;
                match self.spawn(service, &health.program, output) {
                    Ok(pid) => {
                        let until = now + Duration::from_millis(health.timeout_ms);
                        self.members[index].probe = Probe::Running { pid, until };
                    }
                    Err(error) => bail!("the health check of the service {}: {error:#}", service.name),
                }
                Ok(())
            }
            (State::Running { .. }, Probe::Running { pid, until }, _) if until <= now => {
                sys::kill(-pid, libc::SIGKILL);
                let member = &mut self.members[index];
                member.failed_probes += u32::from(!member.is_in_start_period());
                member.plan_probe();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn start(&mut self, index: usize) -> Result<()> {
        let service = self.members[index].service;
        if service.is_main && !service.program.is_empty() {
            self.raise_wall()?;
        }
        let pid = match &service.program[..] {
            // It runs for as long as the branch does.
            [] => 1,
            program => self
                .spawn(service, program, open_output(service)?)
                .with_context(|| format!("the service {}", service.name))?,
        };
        let member = &mut self.members[index];
        member.state = State::Running { pid, since: Instant::now() };
        if self.is_starting {
            member.plan_probe();
        }
        Ok(fs::write(service.folder().join("pid"), pid.to_string())?)
    }

    fn spawn(&self, service: &Service, program: &[String], output: File) -> Result<i32> {
        let (name, arguments) = program.split_first().context("it names no program")?;
        let mut command = Command::new(name);
        command.args(arguments).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        launch::prepare_in_service(&mut command, self.policy, (service, &self.roots), None)?;
        Ok(command.spawn().with_context(|| format!("cannot run {name}"))?.id() as i32)
    }
}
