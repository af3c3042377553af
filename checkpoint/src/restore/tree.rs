//! The life of a restored process in Rust: it takes its place in the tree, gets its descriptors, and sets out on its calls.

use std::collections::HashSet;
use std::convert::Infallible;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coppice_trace::LogFailure;
use rustix::io::Errno;
use rustix::mm::Advice;
use rustix::process::{Pid, fchdir, setpgid, setsid};

use super::Staged;
use super::stage::{Plan, moved_by};
use crate::family::{ForkPlan, INIT};
use crate::files::{Numbers, Peers, Table, Terminals};
use crate::image::{Life, Living};
use crate::memory::{Watch, rings};
use crate::sys;

/// What the processes share while they are rebuilt.
pub struct RestoreContext<'a> {
    pub staged: &'a Staged,
    /// Each process writes a zero when it has its place in the tree, or else a message.
    pub born: (OwnedFd, OwnedFd),
    /// Readable once `numbers` says where the open files are.
    pub go: OwnedFd,
    pub numbers: OwnedFd,
    /// Where some processes are to keep sharing init's descriptor table. All but its keeper write a byte once they have
    /// no more use for what it holds.
    pub done: Option<(OwnedFd, OwnedFd)>,
    pub report: OwnedFd,
    pub terminals: Terminals,
    pub peers: Peers,
}

impl RestoreContext<'_> {
    fn living(&self, birth: &ForkPlan) -> Option<&Living> {
        self.staged.image().processes[birth.process?].living()
    }

    /// The processes that wait for `go`, and make init's calls meanwhile.
    pub fn waiting_pids(&self) -> HashSet<i32> {
        self.staged
            .births
            .walk()
            .into_iter()
            .filter(|birth| !leaves_at_once(birth))
            .map(|birth| birth.kin.pid)
            .collect()
    }

    pub fn await_births(&self, unborn: &mut usize) -> Result<()> {
        let mut bytes = [0; 4096];
        while *unborn > 0 {
            let count = rustix::io::read(&self.born.0, &mut bytes)?;
            if bytes[..count].iter().any(|byte| *byte != 0) {
                bail!("{}", String::from_utf8_lossy(&bytes[..count]).trim_matches('\0'));
            }
            *unborn -= count;
        }
        Ok(())
    }

    /// Gives advice about the staged pages of some processes.
    fn advise<'a>(&self, births: impl IntoIterator<Item = &'a ForkPlan>, advice: Advice) -> Result<()> {
        let pids: HashSet<_> = births.into_iter().map(|birth| birth.kin.pid).collect();
        for offsets in self.staged.blueprint.plan.offsets_of(|pid| pids.contains(&pid)) {
            self.staged.arena.advise(moved_by(self.staged.staging(), offsets), advice)?;
        }
        Ok(())
    }

    /// In init: forks its children, and calls `between` after those of services.
    pub fn fork_first_generation(&self, between: impl FnOnce() -> Result<()>) -> Result<()> {
        let is_in_service = |birth: &ForkPlan| {
            let root = self.living(birth).and_then(|living| self.staged.image().files.last_path(living.root?));
            root.is_some_and(|root| root.starts_with(coppice_trace::SERVICES_FOLDER))
        };
        let (services, others): (Vec<_>, Vec<_>) =
            self.staged.births.late.iter().partition(|birth| birth.walk().into_iter().any(is_in_service));
        if !services.is_empty() {
            self.advise(others.iter().flat_map(|birth| birth.walk()), Advice::LinuxDontFork)?;
            self.fork_all(&services)?;
            self.advise(others.first().into_iter().flat_map(|birth| birth.walk()), Advice::LinuxDoFork)?;
        }
        between().and_then(|()| self.fork_all(&others))
    }

    /// Forks each of `births`. A child inherits only the pages that it or its descendants need.
    fn fork_all(&self, births: &[&ForkPlan]) -> Result<()> {
        if let [_, later @ ..] = births {
            self.advise(later.iter().flat_map(|birth| birth.walk()), Advice::LinuxDontFork)?;
        }
        for (index, birth) in births.iter().enumerate() {
            let pid = birth.kin.pid;
            if index > 0 {
                self.advise(birth.walk(), Advice::LinuxDoFork)?;
            }
            let shares_directory = self.living(birth).is_some_and(|living| living.sharing.directory);
            let also = if birth.as_sibling {
                libc::CLONE_PARENT
            } else if shares_directory {
                libc::CLONE_FS
            } else {
                0
            };
            if sys::fork_as(pid, birth.kin.exit_signal, also, self.staged.pass)
                .with_context(|| format!("making pid {pid}"))?
            {
                self.live(birth);
            }
            self.advise(birth.walk(), Advice::LinuxDontFork)?;
            if leaves_at_once(birth) {
                sys::await_exit(pid, false)?;
                sys::discard_pending(libc::SIGCHLD);
            }
        }
        Ok(())
    }

    /// The whole life of a new process in Rust.
    fn live(&self, birth: &ForkPlan) -> ! {
        let (channel, error) = match self.take_place(birth) {
            Err(error) => (&self.born.1, error),
            Ok(()) => match self.set_out(birth) {
                Err(error) => (&self.report, error),
            },
        };
        // Padded, since a report is told from a failed call by its length.
        rustix::io::write(channel, format!("{:65}", format!("pid {}: {error:#}", birth.kin.pid)).as_bytes())
            .or_debug("report a failed restore");
        sys::exit_as(1 << 8)
    }

    fn take_place(&self, birth: &ForkPlan) -> Result<()> {
        let kin = birth.kin;
        let is_parent = !birth.early.is_empty() || !birth.late.is_empty();
        let advise = |advice| self.advise(is_parent.then_some(birth), advice);
        advise(Advice::LinuxDontFork)?;
        if birth.adopts {
            rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        }
        self.fork_all(&Vec::from_iter(&birth.early))?;
        if kin.session == kin.pid {
            setsid()?;
            let terminal = self.living(birth).and_then(|living| living.terminal);
            terminal.map_or(Ok(()), |terminal| terminal.acquire(&self.terminals))?;
        } else if kin.group == kin.pid || birth.moves {
            setpgid(None, None)?;
        }
        self.fork_all(&Vec::from_iter(&birth.late))?;
        advise(Advice::LinuxDoFork)?;
        if kin.group != kin.pid && !birth.moves {
            join_group(kin.group)?;
        }
        if let Some(living) = self.living(birth) {
            living.proc_files.restore()?;
            let leader =
                || self.staged.image().processes.iter().find(|process| process.kin.pid == kin.session)?.living();
            if living.lacks_terminal
                && let Some(terminal) = leader().and_then(|leader| leader.terminal)
            {
                terminal.leave(&self.terminals)?;
            }
        }
        if let Some(process) = birth.process.map(|index| &self.staged.image().processes[index]) {
            rustix::thread::set_name(&std::ffi::CString::new(&*process.name)?)?;
        }
        rustix::io::write(&self.born.1, &[0])?;
        Ok(())
    }

    /// Waits for the stand-ins and zombies among a process's children to end, without it hearing of that.
    pub fn see_off(&self, parent: &ForkPlan) -> Result<()> {
        for birth in self.staged.births.walk() {
            let is_zombie = birth.process.is_some_and(|index| self.staged.plans[index].is_none());
            if birth.kin.parent == parent.kin.pid && (is_zombie || birth.process.is_none() && !leaves_at_once(birth)) {
                sys::await_exit(birth.kin.pid, is_zombie)?;
                sys::discard_pending(libc::SIGCHLD);
            }
        }
        Ok(())
    }

    /// Stops and continues the children of which a process is still to be told that, without it hearing of either.
    fn continue_children(&self, parent: i32) -> Result<()> {
        let children =
            self.staged.image().processes.iter().filter(|child| child.kin.parent == parent && parent != INIT);
        for child in children.filter(|child| child.living().is_some_and(|living| living.was_continued)) {
            sys::kill(child.kin.pid, libc::SIGSTOP)?;
            sys::await_stopped(child.kin.pid)?;
            sys::await_signal(libc::SIGCHLD);
            sys::kill(child.kin.pid, libc::SIGCONT)?;
            sys::await_signal(libc::SIGCHLD);
        }
        Ok(())
    }

    fn say_done(&self) -> Result<()> {
        Ok(self.done.iter().try_for_each(|(_, done)| rustix::io::write(done, &[0]).map(drop))?)
    }

    fn set_out(&self, birth: &ForkPlan) -> Result<Infallible> {
        if !leaves_at_once(birth) {
            self.peers.serve(birth.kin.pid, &self.go)?;
            if birth.moves {
                join_group(birth.kin.group)?;
            }
            self.see_off(birth)?;
        }
        match birth.process.map(|index| (&self.staged.image().processes[index].life, &self.staged.plans[index])) {
            Some((Life::Running(living), Some(plan))) => {
                self.continue_children(birth.kin.pid)?;
                self.become_process(living, plan)
            }
            Some((Life::Zombie { status }, _)) => self.say_done().map(|()| sys::exit_as(*status)),
            _ => self.say_done().map(|()| sys::exit_as(0)),
        }
    }

    fn become_process(&self, living: &Living, Plan { table, calls, on_failure }: &Plan) -> Result<Infallible> {
        if table.keeps_shared.is_none() {
            sys::unshare_descriptors()?;
        }
        living.terminal.map_or(Ok(()), |terminal| terminal.hand_to_foreground(&self.terminals))?;
        let numbers = Numbers::read(&self.numbers)?;
        for (ring, parking) in rings::parked(&living.memory.rings, self.staged.ring_parking()) {
            ring.restore(&self.staged.arena, parking, numbers.null()?, self.staged.pass)?;
        }
        if !living.sharing.directory {
            if let Some(root) = living.root {
                fchdir(numbers.file((root, false))?)?;
                rustix::process::chroot(".").context("changing its root")?;
            }
            fchdir(numbers.file((living.directory, false))?)?;
        }
        let files = &self.staged.image().files;
        match table.keeps_shared {
            None => {
                self.say_done()?;
                let userfaultfd = table.userfaultfd.map(|_| Watch::open_own()).transpose()?;
                let extra = self.scaffolding(table, &numbers, userfaultfd.as_ref().unwrap_or(&self.report).as_fd())?;
                table.arrange(living, files, &numbers, &extra)?;
                // Its number may be another file's now.
                std::mem::forget(userfaultfd);
            }
            Some(is_keeper) => {
                if is_keeper {
                    self.arrange_shared(living, table, &numbers)?;
                } else {
                    self.say_done()?;
                    sys::await_signal(libc::SIGUSR1);
                }
                if let Some(number) = table.userfaultfd {
                    sys::place(Watch::open_own()?.as_raw_fd(), number, true)?;
                }
            }
        }
        self.staged.arena.run(*calls, *on_failure)
    }

    /// What a process needs only while it is rebuilt, with the number that each is to have.
    fn scaffolding<'a>(
        &'a self,
        table: &Table,
        numbers: &'a Numbers,
        userfaultfd: BorrowedFd<'a>,
    ) -> Result<Vec<(BorrowedFd<'a>, RawFd)>> {
        let mut extra = vec![(self.report.as_fd(), table.report), (numbers.clocks(), table.clocks)];
        extra.extend(table.userfaultfd.map(|number| (userfaultfd, number)));
        extra.extend(table.rulesets.iter().map(|(id, number)| (numbers.ruleset(*id), *number)));
        for (key, number) in &table.mapped {
            extra.push((numbers.file(*key)?, *number));
        }
        Ok(extra)
    }

    /// Makes init's former table that of all who share it, once nobody else is using it, and wakes those.
    fn arrange_shared(&self, living: &Living, table: &Table, numbers: &Numbers) -> Result<()> {
        let (done, _) = self.done.as_ref().context("no table is shared")?;
        // Neither init nor this process writes one.
        let mut bytes = vec![0; self.staged.births.walk().len() - 2];
        std::io::Read::read_exact(&mut std::fs::File::from(done.try_clone()?), &mut bytes)?;
        let processes = self.staged.image().processes.iter().zip(&self.staged.plans);
        let tables = processes.filter_map(|(process, plan)| Some((process.kin.pid, &plan.as_ref()?.table)));
        let sharers = Vec::from_iter(tables.filter(|(_, table)| table.keeps_shared.is_some()));
        // Each puts its own userfaultfd in the place that is held for it.
        let extra = sharers.iter().map(|(_, table)| self.scaffolding(table, numbers, self.report.as_fd()));
        table.arrange(living, &self.staged.image().files, numbers, &extra.collect::<Result<Vec<_>>>()?.concat())?;
        Ok(sharers[1..].iter().try_for_each(|(pid, _)| sys::kill(*pid, libc::SIGUSR1))?)
    }
}

/// A stand-in that founds nothing is only there to leave its children to be adopted.
fn leaves_at_once(birth: &ForkPlan) -> bool {
    birth.process.is_none() && birth.kin.group != birth.kin.pid
}

/// The group's founder may be on another branch of the tree, and not yet born.
fn join_group(group: i32) -> Result<()> {
    let start = Instant::now();
    loop {
        match setpgid(None, Pid::from_raw(group)) {
            Err(Errno::PERM) if start.elapsed() < super::PEER_TIMEOUT => std::thread::sleep(Duration::from_micros(50)),
            joined => return joined.with_context(|| format!("joining process group {group}")),
        }
    }
}
