//! Stops a sandbox for whoever needs that: a step, or a system call that can't be answered while its processes run.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coppice_trace::LogFailure;
use parking_lot::{Mutex, RwLock};

use crate::capture::set_dumpable;
use crate::confinement::Confinements;
use crate::files::HeldFolders;
use crate::freeze::{self, Member, Task};
use crate::inject::Site;
use crate::memory::{Maps, remap};
use crate::notes::{Heard, Notes};
use crate::sys::ptrace::Tracee;
use crate::waits::{Observed, Wait, Waits};
use crate::{arch, obstacle, proc, stubs, thread};

/// A system call that waits for an answer. Until it has one, its thread can't be stopped.
pub trait Referral: Send {
    /// As the host numbers it.
    fn thread(&self) -> i32;
    /// Answers with `ERESTARTNOINTR`, which has the call made again. This works only once the thread has been told to stop.
    fn restart(self: Box<Self>);
    /// Leaves the call to the kernel.
    fn go_on(self: Box<Self>);
}

pub struct Freezer {
    /// The sandbox's init as the host numbers it. It is never stopped.
    pub(crate) init: i32,
    pub(crate) root: OwnedFd,
    /// Lets an injected call through every filter of the sandbox.
    pub(crate) pass: u64,
    /// Held for as long as the sandbox is stopped.
    pub(crate) records: Mutex<Records>,
    /// Never held while a process runs calls, which may need it.
    pub(crate) notes: Mutex<Notes>,
    referrals: Mutex<ReferralQueue>,
    /// A thread can have one tracer. A freeze takes this to attach to one, and a diversion shares it while it has one.
    attaching: RwLock<()>,
}

#[derive(Default)]
pub(crate) struct Records {
    pub waits: Waits,
    pub confinements: Confinements,
    /// The threads whose calls, when they are made again, are to be left to the kernel.
    hopeless: HashSet<i32>,
}

#[derive(Default)]
struct ReferralQueue {
    waiting: HashMap<i32, Box<dyn Referral>>,
    /// The threads that the freeze in progress has told to stop.
    stopping: HashSet<i32>,
}

/// What a stopped process needs before anything else is done with it.
pub(crate) struct Settled {
    pub site: Site,
    pub waits: Vec<Option<Wait>>,
}

impl Freezer {
    pub fn new(init: i32, root: OwnedFd, pass: u64) -> Arc<Self> {
        Arc::new(Self {
            init,
            root,
            pass,
            records: Mutex::default(),
            notes: Mutex::default(),
            referrals: Mutex::default(),
            attaching: RwLock::default(),
        })
    }

    pub(crate) fn freeze(&self, records: &mut Records, stopped: Vec<Member>) -> Vec<Member> {
        records.waits.begin_freeze();
        let members = freeze::freeze(self.init, stopped, &|tracee| {
            let _attaching = self.attaching.write();
            tracee.seize().and_then(|()| tracee.interrupt())?;
            let mut referrals = self.referrals.lock();
            referrals.stopping.insert(tracee.0);
            referrals.waiting.remove(&tracee.0).into_iter().for_each(Referral::restart);
            Ok(())
        });
        self.referrals.lock().stopping.clear();
        members
    }

    /// Makes up for the stop itself, which is needed whether or not anything else succeeds. `None` for a zombie.
    pub(crate) fn settle(&self, member: &mut Member, maps: &mut Maps, waits: &mut Waits) -> Result<Option<Settled>> {
        let pid = member.window();
        let Some(leader) = member.tasks.first() else { return Ok(None) };
        ensure!(member.tasks.iter().all(|task| task.registers.is_64_bit()), obstacle::lasting("is a 32-bit program"));
        let site = Site::prepare(leader.tracee, maps.named("[vdso]")?.end, maps.named("[stack]")?, self.pass)?;
        let mend = |task: &mut Task| {
            thread::abort_restartable_sequence(task)?;
            arch::confirm_call(task, &site)?;
            waits.mend(task, pid, &site, self.init)
        };
        let waits = member.tasks.iter_mut().map(mend).collect::<Result<_>>()?;
        if member.tasks.iter().any(|task| task.has_mapped) {
            *maps = Maps::read(pid)?;
        }
        Ok(Some(Settled { site, waits }))
    }

    /// Takes note of a call that isn't among the [unnoted](crate::unnoted). With an error, the call must fail.
    pub fn note(&self, call: &Heard) -> Result<(), rustix::io::Errno> {
        self.notes.lock().hear(call)
    }

    /// Makes a call by which a thread confines itself. Call this on a thread that ends afterwards.
    pub fn confine(&self, call: Box<dyn Referral>) {
        self.attend(call, Confinements::note_unknown, |processes, (process, thread), confinements| {
            let (member, site) = &mut processes[process];
            confinements.install(site.as_ref().context("it can't run calls")?, &mut member.tasks, thread).map(Some)
        });
    }

    /// Has an `rt_sigaction` go through a signal stub. Only its caller is stopped, and no step is waited for: that could
    /// be waiting for the caller's parent to leave `vfork`. Call this on a thread that ends afterwards.
    pub fn set_action(&self, call: Box<dyn Referral>) {
        let (tracee, _attaching) = (Tracee(call.thread()), self.attaching.read());
        if self.referrals.lock().stopping.contains(&tracee.0) {
            return call.restart();
        }
        // A debugger has it.
        if tracee.seize().and_then(|()| tracee.interrupt()).is_err() {
            return call.go_on();
        }
        call.restart();
        if let Ok(Some(mut task)) = freeze::await_stop(tracee, Observed::default())
            && task.registers.syscall() == Some(libc::SYS_rt_sigaction)
            && task.registers.is_sent_back()
        {
            // This fails only if the thread was killed.
            stubs::divert(&mut task, self.pass).or_debug("divert an interrupted wait");
        }
    }

    /// Makes every read-only shared map of a file again, and calls `renewed`. The call, which is about to change the
    /// file, is then made again. Call this on a thread that ends afterwards.
    pub fn renew_maps(&self, call: Box<dyn Referral>, path: &Path, renewed: impl FnOnce()) {
        let work = |processes: &mut [(Member, Option<Site>)], _, _: &mut Confinements| {
            for (member, site) in processes {
                if let Some(site) = site {
                    // This fails for a process that has no descriptor to spare, which keeps the map that it has.
                    remap::renew_maps(site, &mut member.tasks, self.root.as_fd(), path)
                        .or_debug("renew a process's maps");
                }
            }
            renewed();
            Ok(None)
        };
        self.attend(call, |_| {}, work);
    }

    /// Makes an `mmap` with a new descriptor for its file. Call this on a thread that ends afterwards.
    pub fn map_afresh(&self, call: Box<dyn Referral>) {
        let work =
            |processes: &mut [(Member, Option<Site>)], (process, thread): (usize, usize), _: &mut Confinements| {
                let (member, site) = &mut processes[process];
                remap::map_afresh(site.as_ref().context("it can't run calls")?, &mut member.tasks, thread).map(Some)
            };
        self.attend(call, |_| {}, work);
    }

    /// Calls `replace`, which puts new folders in the place of these, and moves all that holds them over. The call is
    /// then made again. Call this on a thread that ends afterwards.
    pub fn replace_folders(&self, call: Box<dyn Referral>, folders: &[PathBuf], replace: impl FnOnce() -> Result<()>) {
        self.attend(
            call,
            |_| {},
            |processes, _, _| {
                let find = |(member, site): &(Member, Option<Site>)| {
                    if member.tasks.is_empty() && member.trouble.is_none() {
                        return Ok(HeldFolders::default());
                    }
                    let held = HeldFolders::under(member.window(), folders)?;
                    ensure!(held.is_empty() || site.is_some(), "it can't run calls");
                    Ok(held)
                };
                let held = processes.iter().map(find).collect::<Result<Vec<_>>>()?;
                HeldFolders::check_locks(&held)?;
                let replaced = replace();
                for ((member, site), held) in processes.iter_mut().zip(held) {
                    site.iter().for_each(|site| {
                        held.open_again(site, &mut member.tasks).or_warn("reopen a process's folders")
                    });
                }
                replaced.map(|()| None)
            },
        );
    }

    /// `work` is given the stopped processes and the caller's place among them, and returns the call's result or else
    /// has it made again. `unattended` hears of a call that is left to the kernel.
    fn attend(
        &self,
        call: Box<dyn Referral>,
        unattended: impl FnOnce(&mut Confinements),
        work: impl FnOnce(&mut [(Member, Option<Site>)], (usize, usize), &mut Confinements) -> Result<Option<i64>>,
    ) {
        let (caller, mut referrals) = (call.thread(), self.referrals.lock());
        if referrals.stopping.contains(&caller) {
            return call.restart();
        }
        referrals.waiting.insert(caller, call);
        drop(referrals);
        let records = &mut *self.records.lock();
        let leave = |records: &mut Records| {
            if let Some(call) = self.referrals.lock().waiting.remove(&caller) {
                unattended(&mut records.confinements);
                call.go_on();
            }
        };
        if !self.referrals.lock().waiting.contains_key(&caller) {
            return;
        }
        if records.hopeless.remove(&caller) {
            return leave(records);
        }
        let (members, init) = (self.freeze(records, Vec::new()), proc::status(self.init));
        let prepare = |mut member: Member| {
            let settled = Maps::read(member.window())
                .and_then(|mut maps| self.settle(&mut member, &mut maps, &mut records.waits));
            let is_safe = member.trouble.is_none()
                && init.as_ref().is_ok_and(|init| records.confinements.check(&member.tasks, init).is_ok());
            (member, settled.ok().flatten().filter(|_| is_safe).map(|settled| settled.site))
        };
        let mut processes: Vec<_> = members.into_iter().map(prepare).collect();
        let is_caller = |task: &Task| task.tracee.0 == caller && task.registers.is_sent_back();
        let place = processes
            .iter()
            .enumerate()
            .find_map(|(index, (member, _))| Some((index, member.tasks.iter().position(is_caller)?)));
        let outcome = place
            .map(|place| (place, while_dumpable(&mut processes, |all| work(all, place, &mut records.confinements))));
        match outcome {
            Some(((process, thread), Ok(Some(result)))) => {
                processes[process].0.tasks[thread].registers.finish_call(result)
            }
            Some((_, Ok(None))) => {}
            Some((_, Err(_))) => _ = records.hopeless.insert(caller),
            // A debugger has it.
            None => leave(records),
        }
    }
}

/// Without root, the descriptors of a process that isn't dumpable can't be listed. So it is dumpable for `work`.
fn while_dumpable<T>(
    processes: &mut [(Member, Option<Site>)],
    work: impl FnOnce(&mut [(Member, Option<Site>)]) -> Result<T>,
) -> Result<T> {
    let is_hidden = |member: &Member| std::fs::read_dir(format!("/proc/{}/fd", member.window())).is_err();
    let hidden: Vec<_> = processes.iter().map(|(member, _)| is_hidden(member)).collect();
    let set = |processes: &mut [(Member, Option<Site>)], is_dumpable| {
        for ((member, site), _) in processes.iter_mut().zip(&hidden).filter(|(_, is_hidden)| **is_hidden) {
            // This fails only if the process was killed.
            site.iter().for_each(|site| {
                set_dumpable(site, &mut member.tasks, is_dumpable).or_debug("set whether a process is dumpable")
            });
        }
    };
    set(processes, true);
    let outcome = work(processes);
    set(processes, false);
    outcome
}
