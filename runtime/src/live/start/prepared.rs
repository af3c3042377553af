//! A sandbox that has its step's files and memory, and has run nothing yet.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail, ensure};
use coppice_checkpoint::{Image, Parked, Tracker, Warden, probes};
use coppice_sandbox::{Alias, Changes, Mediator, Overlay, Policy, Rules};
use coppice_trace::Objects;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::holder::Holder;
use super::{Origin, held_of_the_host, only};
use crate::egress::Egress;
use crate::helper::{Birth, Channel, FromInit, Spawn, ToInit};
use crate::live::drain::{self, Background};
use crate::live::{Door, Init, Limits, Live, Recorder, Shell, limits, referrals};
use crate::runtime::{Caller, Runtime};

pub struct Prepared {
    live: Live,
    parked: Option<Parked>,
    holder: Weak<Holder>,
    has_timer: bool,
}

fn hear(init: &Init) -> Result<(Birth, Vec<OwnedFd>)> {
    let (FromInit::Birth(news), files) = init.next_reply()? else { bail!("the sandbox spoke out of turn") };
    Ok((news, files))
}

impl Prepared {
    pub fn new(runtime: &Runtime, origin: Origin, caller: &dyn Caller) -> Result<Self> {
        let Origin { id, commit, .. } = origin;
        let policy: Policy = runtime.store.load(origin.policy)?;
        if let Some(obstacle) = &policy.obstacle {
            bail!(
                crate::Error::conflict(obstacle).hint("`log`, `diff`, `cat` and `apply --dir` work on it all the same")
            );
        }
        probes::check_essentials()?;
        let pids = limits::pids_from_inside(&policy)?;
        let stack = runtime.stack(commit.files, id, caller)?;
        let (mut room, namespaces) = runtime.warm.rooms.take(origin.policy, &policy)?;
        let throw_out = |_: &anyhow::Error| runtime.janitor.remove(room.folder().to_owned(), None);
        let holder =
            runtime.warm.holders.get(runtime, origin, room.layout(), policy.sole_user()).inspect_err(throw_out)?;
        let image = holder.loaded.as_ref().map(|loaded| loaded.blueprint().image());

        let rules = Rules {
            pass: holder.pass,
            userfaultfd_pass: coppice_checkpoint::USERFAULTFD_PASS,
            stub_pass: coppice_checkpoint::STUB_PASS,
            aliased_code: image.map(|image| image.code_of_file_holders()).unwrap_or_default(),
            has_hard_links: stack.has_hard_links(),
            has_listings: image.is_some_and(Image::has_unread_entries),
            sole_root: policy.sole_user().filter(|user| user.uid == 0).map(|root| root.gid),
            allows_guard_pages: probes::can_capture_guard_pages(),
        };
        let shell_pid = commit.shell.filter(|_| image.is_some());
        let spawn = Spawn { entry: room.entry(&stack), rules, pids, policy, shell: shell_pid };
        let (channel, their_channel) = Channel::pair()?;
        let (report, their_report) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let files: Vec<_> =
            [&their_channel, &their_report].into_iter().chain(&room.namespaces).map(AsFd::as_fd).collect();
        let spawned = holder.spawn(&spawn, &files).inspect_err(throw_out)?;
        let mut init = Init::new(spawned, channel, room.folder().to_owned(), runtime.janitor.clone());
        drop((their_channel, their_report));
        let limits = Limits::around(&init, &spawn.policy, runtime.janitor.clone())?;

        let files = loop {
            match hear(&init)? {
                (Birth::Overlays(are_read_only), files) => {
                    ensure!(files.len() == are_read_only.len(), "the daemon has run out of descriptors");
                    init.overlays
                        .extend(files.into_iter().zip(are_read_only).map(|(file, flag)| Overlay::new(file, flag)));
                }
                (Birth::Confined(left_out), files) => {
                    room.leave_out(&left_out);
                    break files;
                }
                _ => bail!("the sandbox spoke out of turn"),
            }
        };
        let [listener, root] = <[_; 2]>::try_from(files).ok().context("the daemon has run out of descriptors")?;
        let held = image.iter().flat_map(|image| image.open_paths()).map(PathBuf::from).collect();
        let warden = Warden::new(init.pid, root.try_clone()?, holder.pass);
        let refer = referrals::refer_to(warden.clone(), runtime.outside.clone());
        let mediator = Mediator::start(listener, root.try_clone()?, &room, &stack, held, refer)?;
        init.send(&ToInit::Proceed, &[])?;

        let (background, mut shell_pipes) = (Background::new(runtime.drain.clone()), Vec::new());
        let (held, handover) = loop {
            match hear(&init)? {
                (Birth::Fill(content), files) => {
                    content.fill(&*runtime.store, &only(files)?.into())?;
                    init.send(&ToInit::Proceed, &[])?;
                }
                (Birth::Pipe(label), files) if label == drain::LABEL => background.add(only(files)?)?,
                (Birth::Pipe(label), files) => shell_pipes.push((label, only(files)?)),
                (Birth::Ready(held, handover), _) => break (held, handover),
                _ => bail!("the sandbox spoke out of turn"),
            }
        };
        mediator.set_aliases(held.into_iter().map(|file| Alias {
            code: file.code,
            real: file.real,
            apparent: file.apparent,
            speaks_for_device: file.speaks_for_device,
        }));
        let (mut tracker, mut parked) = (Tracker::new(warden, namespaces(root)), None);
        if let Some((loaded, handover)) = holder.loaded.clone().zip(handover) {
            let parked = parked.insert(tracker.park(loaded, holder.staging, report, handover)?);
            // The advice so far was the restore's own, which the tracker knows.
            mediator.take_advisers();
            mediator.set_listings(std::mem::take(&mut parked.listings));
            init.send(&ToInit::Proceed, &[])?;
        }
        mediator.note_restored();
        limits.enforce(init.pid, &spawn.policy)?;
        let lent = parked.as_mut().map(|parked| std::mem::take(&mut parked.lent)).unwrap_or_default();
        let agent = runtime.agent_in(origin)?.map(|record| record.restore(runtime, lent)).transpose()?;
        let changes = Changes::new(runtime.watcher.clone(), &room, commit.files);
        let live = Live {
            recorder: Recorder::new(&init, tracker, changes, mediator.clone(), commit.files),
            held_of_the_host: Some(image.map(|image| held_of_the_host(image, room.layout())).unwrap_or_default()),
            agent,
            door: Door::new(init.process()),
            origin: id,
            layers: stack,
            events: Vec::new(),
            shell: shell_pid.map(|pid| Shell::restored(pid, shell_pipes)).transpose()?,
            layout: room.layout().clone(),
            control: room.control,
            egress: Egress::open(&init, &spawn.policy.hosts)?,
            policy: spawn.policy.into(),
            init,
            limits,
            mediator,
            background,
        };
        Ok(Self { live, parked, holder: Arc::downgrade(&holder), has_timer: image.is_some_and(Image::has_timer) })
    }

    pub fn can_wait(&self) -> bool {
        self.parked.as_ref().is_none_or(Parked::can_wait)
    }

    /// Whether its memory still counts towards the bound on holders.
    pub fn has_holder(&self) -> bool {
        self.holder.strong_count() > 0
    }

    /// Whether it is as good as one made now.
    pub fn is_usable(&self) -> bool {
        self.live.init.is_alive()
            && self.live.layout.is_current()
            && self.live.layers.check_intact().is_ok()
            && self.holder.upgrade().is_some_and(|holder| holder.is_usable())
    }

    pub fn release(self, reseed: bool) -> Result<Live> {
        let Self { mut live, parked, has_timer, .. } = self;
        live.init.look_at_the_host_afresh()?;
        live.agent.iter().for_each(|agent| agent.wires().openings.watch(live.init.pid));
        live.agent.iter().try_for_each(|agent| agent.wires().await_exit(&live.init))?;
        parked.into_iter().try_for_each(|parked| live.recorder.lock().tracker.release(parked, reseed))?;
        live.recorder.lock().note_start(has_timer);
        // Only now, since no clock can be set once a process is under it.
        live.agent.iter().try_for_each(|agent| agent.wires().launch(&live.init))?;
        if let Some(shell) = live.shell.as_mut().filter(|_| reseed) {
            shell.reseed(u32::from_ne_bytes(super::random()?));
        }
        Ok(live)
    }
}
