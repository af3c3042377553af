//! A sandbox that has its step's files and memory, and has run nothing yet.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail, ensure};
use coppice_checkpoint::{Freezer, Image, Parked, Tracker, probes};
use coppice_policy::{Policy, Service};
use coppice_sandbox::{Alias, Changes, Layout, Mediator, Overlay, Rules, Stack};
use coppice_trace::{AnyId, Event, Objects};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::zygote::{Origin, Zygote};
use super::{StartPoint, Urgency, only};
use crate::caller::Caller;
use crate::drain::{self, Background};
use crate::egress::Egress;
use crate::events::EventLog;
use crate::helper::{Channel, FromInit, Spawn, Startup, ToInit};
use crate::init::Init;
use crate::machine::host_view::held_of_the_host;
use crate::machine::{Engine, Limits, Machine, Recorder, STACK_BYTES, Shell, limits, referrals};
use crate::port_forwarder::PortForwarder;
use crate::spawned::SpawnedCommands;

pub struct Prepared {
    machine: Machine,
    parked: Option<Parked>,
    zygote: Weak<Zygote>,
    has_timer: bool,
}

fn hear(init: &Init) -> Result<(Startup, Vec<OwnedFd>)> {
    let (FromInit::Startup(news), files) = init.next_reply()? else { bail!("the sandbox spoke out of turn") };
    Ok((news, files))
}

/// A step's files and memory. If both have to be made, they are made side by side.
fn gather(
    engine: &Engine,
    from: StartPoint,
    (policy, layout): (&Policy, &Layout),
    urgency: Urgency,
    caller: &dyn Caller,
) -> Result<(Stack, Origin)> {
    let stack = || engine.stack(from.commit.files, from.id, caller);
    let origin = || engine.pool.zygotes.get(engine, from, (layout, policy.ids()), urgency);
    if from.commit.processes.is_none() || from.files_only || engine.layers.contains(from.commit.files) {
        return Ok((stack()?, origin()?));
    }
    std::thread::scope(|scope| {
        let span = tracing::Span::current();
        let stack =
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || span.in_scope(stack))?;
        let origin = origin();
        Ok((stack.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?, origin?))
    })
}

impl Prepared {
    pub fn new(engine: &Engine, from: StartPoint, urgency: Urgency, caller: &dyn Caller) -> Result<Self> {
        let StartPoint { id, commit, .. } = from;
        let policy: Policy = engine.store.load(from.policy)?;
        if let Some(obstacle) = &policy.obstacle {
            bail!(
                coppice_runtime::Error::conflict(obstacle)
                    .hint("`log`, `diff`, `cat` and `apply --dir` work on it all the same")
            );
        }
        probes::check_essentials()?;
        super::id_limits::check_user(&policy)?;
        let pids = limits::pids_from_inside(&policy)?;
        let (mut namespaces, probe) = engine.pool.namespaces.take(from.policy, &policy)?;
        let throw_out = |_: &anyhow::Error| engine.cleaner.remove(namespaces.folder().to_owned(), None);
        let (stack, Origin { zygote, loaded, pass, refill }) =
            gather(engine, from, (&policy, namespaces.layout()), urgency, caller).inspect_err(throw_out)?;
        let image = loaded.as_ref().map(|loaded| loaded.blueprint().image());

        let coppice_checkpoint::Unnoted { socket_options, prctl, arch_prctl, fcntl } = coppice_checkpoint::unnoted();
        let rules = Rules {
            unnoted: coppice_sandbox::Unnoted { socket_options, prctl, arch_prctl, fcntl },
            pass,
            userfaultfd_pass: coppice_checkpoint::USERFAULTFD_PASS,
            stub_pass: coppice_checkpoint::STUB_PASS,
            aliased_code: image.map(|image| image.code_of_file_holders()).unwrap_or_default(),
            has_hard_links: stack.has_hard_links(),
            has_listings: image.is_some_and(Image::has_unread_entries),
            ids: policy.ids(),
            has_sidecars: policy.services().len() > 1,
            allows_guard_pages: probes::can_capture_guard_pages(),
        };
        let shell_pid = commit.shell.filter(|_| image.is_some());
        let spawn = Spawn {
            entry: namespaces.entry(&stack, image.is_some_and(Image::has_deleted_files)),
            rules,
            pids,
            policy,
            shell: shell_pid,
            is_of_relative: refill.is_some(),
        };
        let (channel, their_channel) = Channel::pair()?;
        let (report, their_report) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let files: Vec<_> =
            [&their_channel, &their_report].into_iter().chain(&namespaces.fds).map(AsFd::as_fd).collect();
        let spawned = zygote.spawn(&spawn, &files).inspect_err(throw_out)?;
        let mut init = Init::new(spawned, channel, namespaces.folder().to_owned(), engine.cleaner.clone());
        drop((their_channel, their_report));
        let mut filled = Ok(());
        if let Some((refill, loaded)) = refill.zip(loaded.as_ref()) {
            init.send(loaded.blueprint(), &[])?;
            ensure!(matches!(hear(&init)?.0, Startup::Staged), "the sandbox spoke out of turn");
            filled = refill.write(&engine.store, init.pid, zygote.staging);
        }
        // Only now, so that those pages count against no limit, as a zygote's don't.
        let limits = filled.and_then(|()| Limits::around(&init, &spawn.policy, engine.cleaner.clone()));

        let files = loop {
            match hear(&init)? {
                (Startup::Overlays(are_read_only), files) => {
                    ensure!(files.len() == are_read_only.len(), "the daemon has run out of descriptors");
                    init.overlays
                        .extend(files.into_iter().zip(are_read_only).map(|(file, flag)| Overlay::new(file, flag)));
                }
                (Startup::Confined(left_out), files) => {
                    namespaces.leave_out(&left_out);
                    break files;
                }
                _ => bail!("the sandbox spoke out of turn"),
            }
        };
        // Both fail if init has ended, and it has told the cause of that by now.
        let limits = limits?;
        let [listener, root] = <[_; 2]>::try_from(files).ok().context("the daemon has run out of descriptors")?;
        let held = image.iter().flat_map(|image| image.open_paths()).map(PathBuf::from).collect();
        let freezer = Freezer::new(init.pid, root.try_clone()?, pass);
        let refer = referrals::refer_to(freezer.clone(), engine.host_threads.clone());
        let mediator = Mediator::start(listener, root.try_clone()?, &namespaces, &stack, held, refer)?;
        init.send(&ToInit::Proceed, &[])?;

        let (background, mut shell_pipes) = (Background::new(engine.drain.clone()), Vec::new());
        let (held, handover) = loop {
            match hear(&init)? {
                (Startup::Fill(content), files) => {
                    content.fill(&*engine.store, &only(files)?.into())?;
                    init.send(&ToInit::Proceed, &[])?;
                }
                (Startup::Pipe(label), files) if label == drain::LABEL => background.add(only(files)?)?,
                (Startup::Pipe(label), files) => shell_pipes.push((label, only(files)?)),
                (Startup::Ready(held, handover), _) => break (held, handover),
                _ => bail!("the sandbox spoke out of turn"),
            }
        };
        mediator.set_aliases(held.into_iter().map(|file| Alias {
            code: file.code,
            real: file.real,
            apparent: file.apparent,
            speaks_for_device: file.speaks_for_device,
        }));
        let (mut tracker, mut parked) = (Tracker::new(freezer, probe(root)), None);
        if let Some((loaded, handover)) = loaded.clone().zip(handover) {
            let parked = parked.insert(tracker.park(loaded, zygote.staging, report, handover)?);
            // The advice so far was the restore's own, which the tracker knows.
            mediator.take_advisers();
            mediator.set_listings(std::mem::take(&mut parked.listings));
            init.send(&ToInit::Proceed, &[])?;
        }
        mediator.note_restored();
        limits.enforce(init.pid, &spawn.policy)?;
        let egress = Egress::open(&init, std::mem::take(&mut namespaces.network), &spawn.policy, &engine.host_threads)?;
        let mut lent = parked.as_mut().map(|parked| std::mem::take(&mut parked.lent)).unwrap_or_default();
        egress.restore(&mut lent)?;
        let pids = Vec::from_iter(image.iter().flat_map(|image| image.programs()).map(|(pid, _)| pid));
        let around = (init.handle.clone(), engine.host_threads.clone(), background.clone());
        let spawned = SpawnedCommands::restore(around, &mut lent, &pids)?;
        let agent = from.agent(&engine.store)?;
        let agent =
            agent.map(|record| record.restore(&engine.store, &engine.network, &engine.answers, lent)).transpose()?;
        let changes = Changes::new(engine.watcher.clone(), &namespaces, commit.files);
        let machine = Machine {
            recorder: Recorder::new(&init, tracker, changes, mediator.clone(), commit.files),
            held_of_the_host: Some(image.map(|image| held_of_the_host(image, namespaces.layout())).unwrap_or_default()),
            agent,
            port_forwarder: PortForwarder::new(
                init.process(),
                (0..spawn.policy.services().len()).map(Service::address).collect(),
            ),
            origin: id,
            layers: stack,
            shell: shell_pid.map(|pid| Shell::restored(pid, shell_pipes)).transpose()?,
            layout: namespaces.layout().clone(),
            control: namespaces.control,
            egress,
            policy: spawn.policy.into(),
            init,
            limits,
            mediator,
            background,
            spawned,
            unreleased: None,
            services_to_run: None,
        };
        Ok(Self { machine, parked, zygote: Arc::downgrade(&zygote), has_timer: image.is_some_and(Image::has_timer) })
    }

    pub fn can_wait(&self) -> bool {
        self.parked.as_ref().is_none_or(Parked::can_wait)
    }

    /// Whether its memory still counts towards the bound on zygotes.
    pub fn has_zygote(&self) -> bool {
        self.zygote.strong_count() > 0
    }

    /// Whether it is as good as one made now.
    pub fn is_usable(&self) -> bool {
        self.machine.init.is_alive()
            && self.machine.layout.is_current()
            && self.machine.layers.check_intact().is_ok()
            && self.zygote.upgrade().is_some_and(|zygote| zygote.is_usable())
    }

    /// The machine, whose processes wait for [`Machine::release`].
    pub fn into_machine(self, reseed: bool) -> Result<Machine> {
        let Self { mut machine, parked, has_timer, .. } = self;
        machine.init.look_at_the_host_afresh()?;
        machine.unreleased = Some(Unreleased { parked, has_timer, reseed });
        Ok(machine)
    }
}

/// A machine's processes, restored but not yet let go.
pub(in crate::machine) struct Unreleased {
    parked: Option<Parked>,
    has_timer: bool,
    reseed: bool,
}

impl Machine {
    /// Whether its processes have been let go. Until then it is just as its commit has it.
    pub fn is_released(&self) -> bool {
        self.unreleased.is_none()
    }

    /// Lets its processes go, unless that is done.
    pub fn release(&mut self) -> Result<()> {
        let Some(Unreleased { parked, has_timer, reseed }) = self.unreleased.take() else { return Ok(()) };
        if let Some(agent) = &self.agent {
            agent.io().openings.watch(self.init.pid);
            agent.io().give_login(&self.control, &self.policy)?;
            agent.io().await_exit(&self.init)?;
        }
        self.spawned.await_exits()?;
        self.write_variables()?;
        self.services_to_run = (!self.policy.services().is_empty()).then_some(parked.is_none());
        if let Some(parked) = parked {
            self.recorder.lock().tracker.release(parked, reseed)?;
        }
        self.recorder.lock().note_start(has_timer);
        // Only now, since no clock can be set once a process is under it.
        if self.services_to_run.is_none() {
            self.agent.iter().try_for_each(|agent| agent.io().launch(&self.init))?;
        }
        if let Some(shell) = self.shell.as_mut().filter(|_| reseed) {
            shell.reseed(u32::from_ne_bytes(super::random()?));
        }
        Ok(())
    }

    /// Returns once its services are up, and then starts a new agent. Call it once the network is open, which they may need.
    pub fn run_services(&mut self, caller: &dyn Caller, log: &EventLog) -> Result<()> {
        let Some(afresh) = self.services_to_run.take() else { return Ok(()) };
        self.init.send(&ToInit::RunServices { afresh }, &[])?;
        if afresh {
            let lacks_user = |service: &&Service| self.policy.ids().lacks(AnyId::User(service.uid));
            if let Some(Service { name, uid, .. }) = self.policy.services().iter().find(lacks_user) {
                let reason =
                    format!("had the service {name} try to become {}", self.policy.ids().explain(AnyId::User(*uid)));
                log.record(Event::UserLacking { reason });
            }
            caller.hung_up().wait(&[PollFd::from_borrowed_fd(self.init.news(), PollFlags::IN)], None)?;
            ensure!(!caller.hung_up().is_set(), "it was interrupted while its services started");
            self.init.next_reply().map_err(|error| {
                let lack = self.mediator.take_lack_of_user().or_else(|| {
                    let service = self.policy.services().iter().find(lacks_user)?;
                    Some(format!("lacks {}", self.policy.ids().explain(AnyId::User(service.uid))))
                });
                let error = coppice_runtime::Error::conflict(format!("{error:#}"));
                lack.into_iter().fold(error, |error, lack| {
                    coppice_runtime::Error::conflict(format!("{}\nThe branch {lack}", error.message))
                        .hint("`coppice doctor` has the fix")
                })
            })?;
        }
        self.agent.iter().try_for_each(|agent| agent.io().launch(&self.init))
    }
}
