//! Captures a machine's files, processes and agent at one instant.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use coppice_checkpoint::CaptureContext;
use coppice_trace::{Event, Gap, Id, InUse, Root, Writer};
use parking_lot::{ArcMutexGuard, RawMutex};
use rustix::event::{EventfdFlags, eventfd};

use super::host_view::held_of_the_host;
use super::observed::Observed;
use super::recorder::Reading;
use super::{Engine, Machine, Recorder, Shell};
use crate::agent::{AgentSnapshot, Life};
use crate::events::EventLog;
use crate::helper::ToInit;
use crate::init::EXIT_TIMEOUT;
use crate::recording::Recording;
use crate::spawned::HeldCommands;

/// The gap of a commit that has no processes on purpose.
pub fn left_out() -> Gap {
    Gap { pid: None, program: String::new(), reason: Gap::LEFT_OUT.to_owned() }
}

#[derive(Clone, Copy)]
pub struct CaptureOptions {
    /// The first parent of the commit that is to have it.
    pub parent: Id,
    /// The number of its step. None for a save.
    pub step: Option<u64>,
    /// Whether it is the step of the agent's oldest model request that has none yet.
    pub is_for_request: bool,
    /// Whether it is the step of the agent's rest at its prompt.
    pub is_for_rest: bool,
    /// Whether nothing is to go in to the agent or come out of it afterwards, until it is unsealed.
    pub seals_agent: bool,
}

/// What a capture has stored, for a commit to name.
#[derive(Clone)]
pub struct Captured {
    pub files: Id,
    pub processes: Option<Id>,
    pub shell: Option<i32>,
    pub gaps: Vec<Gap>,
    pub agent: Option<Id>,
    /// All that has happened since the last commit.
    pub events: Vec<Event>,
    /// The latest interim commit since the last capture.
    pub interim: Option<Id>,
}

/// A capture that no commit has yet. The processes are running again.
///
/// Whoever commits it calls [`Snapshot::acknowledge`]. If it is dropped instead, the next capture has all that it had.
pub struct Snapshot<'a> {
    pub captured: Captured,
    /// What jobs have printed since the last commit.
    pub background_output: Recording,
    attempt: Attempt<'a>,
    reading: Reading,
    agent: Option<AgentSnapshot>,
    commands: HeldCommands,
    /// Whether the machine ends once a commit has it.
    is_last: bool,
    log: &'a EventLog,
    /// How many of the log's events it has.
    logged: usize,
}

/// Takes back a capture's effects on the machine, unless it ends in a commit.
struct Attempt<'a> {
    machine: &'a mut Machine,
    /// Held until then, so that whoever reads the files meanwhile finds the commit that they belong to.
    recorder: ArcMutexGuard<RawMutex, Recorder>,
    is_committed: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if !self.is_committed {
            if let Some(agent) = &self.machine.agent {
                agent.unseal();
            }
            self.recorder.forget();
        }
    }
}

impl Machine {
    /// Stops the processes, stores them and the files through `writer`, and lets them go on.
    pub fn capture<'a>(
        &'a mut self,
        engine: &Engine,
        log: &'a EventLog,
        writer: &mut Writer,
        options: CaptureOptions,
    ) -> Result<Snapshot<'a>> {
        let CaptureOptions { parent, step, is_for_request, is_for_rest, seals_agent } = options;
        let agent = self.agent();
        let mut attempt = Attempt { recorder: self.recorder.lock_arc(), machine: self, is_committed: false };

        // While this is held, no byte moves between the agent and its model or its console.
        let mut io = agent.as_ref().map(|agent| agent.io());
        let files_only = is_for_request && !seals_agent && io.iter().any(|io| io.gateway.has_files_only_steps());
        let mut commands = attempt.machine.spawned.hold_still();
        let carrier = (!commands.is_empty()).then(|| eventfd(0, EventfdFlags::CLOEXEC)).transpose()?;
        let mut lent = io.as_mut().map(|io| io.lend()).unwrap_or_default();
        lent.extend(carrier.as_ref().map(|it| commands.lend(it.as_fd())).transpose()?.into_iter().flatten());
        let (mut captured, reading, pids) =
            attempt.read(engine, log, writer, Some(&lent[..]).filter(|_| !files_only))?;
        let streams = commands.store(pids.as_deref(), writer)?;
        let mut agent = io.zip(agent.as_ref()).map(|(mut io, agent)| {
            if let (Some(pids), Life::Running { pid }) = (pids, io.life)
                && !pids.contains(&pid)
            {
                io.notice_exit(EXIT_TIMEOUT);
            }
            io.is_sealed = seals_agent;
            io.openings.take_event().into_iter().for_each(|event| log.record(event));
            io.take_prompts(is_for_request).into_iter().for_each(|event| log.record(event));
            step.into_iter().for_each(|step| io.note_step(step, is_for_rest));
            io.snapshot(agent, is_for_request)
        });

        let pending = log.pending();
        let logged = pending.len();
        // These bear on the agent's requests, so they come before those.
        let (first, rest): (Vec<_>, Vec<_>) = pending
            .into_iter()
            .partition(|event| matches!(event, Event::Steered(_) | Event::Opened { .. } | Event::Prompt { .. }));
        captured.events = first;
        if let Some(agent) = &mut agent {
            let (record, events) = agent.store(&engine.answers, parent, writer)?;
            captured.agent = record;
            captured.events.extend(events);
        }
        // A command's last output comes before its exit.
        let (exits, rest): (Vec<_>, Vec<_>) = rest.into_iter().partition(|event| matches!(event, Event::Exited(_)));
        captured.events.extend(rest.into_iter().chain(streams).chain(exits));
        let background_output = attempt.machine.background.pending();
        let is_last = seals_agent && step.is_none();
        Ok(Snapshot { captured, background_output, attempt, reading, agent, commands, is_last, log, logged })
    }
}

impl Attempt<'_> {
    /// Reads the files, and the processes too if it is given the descriptors that the agent's I/O lends. Also returns the
    /// pids in the image, if that is whole.
    fn read(
        &mut self,
        engine: &Engine,
        log: &EventLog,
        writer: &mut Writer,
        lent: Option<&[(Vec<u8>, BorrowedFd)]>,
    ) -> Result<(Captured, Reading, Option<Vec<i32>>)> {
        let Self { machine, recorder, .. } = self;
        machine.check_alive()?;
        machine.notice_shell_exit(log)?;
        let mut pipes = machine.background.pipes();
        pipes.extend(machine.shell.iter().flat_map(Shell::pipes));
        let limits = machine.limits.take_news(&machine.policy);
        limits.into_iter().for_each(|reason| log.record(Event::LimitReached { reason }));
        let network = machine.egress.begin_capture()?;
        let all_lent = Vec::from_iter(lent.into_iter().flatten().cloned().chain(network.lend()));
        let context = CaptureContext {
            forwarded: &machine.port_forwarder.clients(),
            is_exit: &|address| machine.egress.is_exit(address),
            pipes: &pipes,
            lent: &all_lent,
            versioned: &machine.layout.versioned(),
            ids: machine.policy.ids(),
            backups: &engine.backups,
            observed: &Observed(&machine.mediator),
            last_pid: &|| machine.init.ask_for_pid(&ToInit::TellLastPid, &[]),
            ask_inside: &|witness, socket| machine.init.ask_for_pid(&ToInit::Ask(witness), &[socket]),
        };
        let (image, reading) = recorder.capture(lent.and(Some(&context)), writer)?;
        // Only now, so that no step has the effects of an attempt without its event.
        if let Some(reason) = machine.mediator.take_lack_of_user() {
            log.record(Event::UserLacking { reason });
        }
        let image = image.unwrap_or_else(|| Err(vec![left_out()]));
        machine.held_of_the_host = image.as_ref().ok().map(|image| held_of_the_host(image, &machine.layout));
        let mut captured = Captured {
            files: reading.files,
            processes: None,
            shell: None,
            gaps: Vec::new(),
            agent: None,
            events: Vec::new(),
            interim: recorder.interim(),
        };
        let image = match image {
            Ok(image) => image,
            Err(gaps) => return Ok((Captured { gaps, ..captured }, reading, None)),
        };
        let pids = Vec::from_iter(image.programs().map(|(pid, _)| pid));
        captured.shell = machine.shell.as_ref().map(|shell| shell.pid).filter(|shell| pids.contains(shell));
        captured.processes = (!image.is_empty()).then(|| writer.save(&image)).transpose()?;
        Ok((captured, reading, Some(pids)))
    }
}

impl Snapshot<'_> {
    pub fn machine(&self) -> &Machine {
        self.attempt.machine
    }

    /// Tells the machine that a commit has it, so that the next capture builds on it.
    pub fn acknowledge(self, in_use: &InUse) {
        let Self { captured, mut attempt, background_output, reading, agent, mut commands, is_last, log, logged } =
            self;
        commands.acknowledge(is_last);
        attempt.is_committed = true;
        attempt.machine.background.acknowledge(&background_output);
        attempt.recorder.note_committed(reading, captured.processes.map(|image| in_use.pin(Root::Image(image))));
        log.acknowledge(logged);
        if agent.is_some_and(AgentSnapshot::acknowledge) {
            attempt.machine.agent = None;
        }
    }
}
