//! The zygote's part: an arena with every process's pages, and the calls by which each will rebuild itself.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use coppice_trace::LogFailure;
use rustix::mm::Advice;

use crate::arch::address_space_end;
use crate::credentials::Credentials;
use crate::family::ForkPlan;
use crate::files::{Table, TablePlanner};
use crate::image::{Image, Living};
use crate::memory::pages::HUGE_PAGE;
use crate::memory::{self, Blueprint, KernelPages, Maps, Source, Window};
use crate::proc;
use crate::script::{Call, Script};
use crate::sys::{self, Arena, CloneArgs};
use crate::thread::Thread;

/// The arena starts with the runner, room to park the kernel's pages, the scripts, and room to park rings of asynchronous
/// I/O. Only what is used is resident.
const PARKING_OFFSET: u64 = 64 << 10;
const SCRIPTS_OFFSET: u64 = HUGE_PAGE;
const RINGS_OFFSET: u64 = 3 << 28;
const STAGING_OFFSET: u64 = 1 << 30;

/// An image, ready in this process to be rebuilt by any number of its copies.
pub struct Staged {
    pub(super) blueprint: Blueprint,
    pub(super) births: ForkPlan,
    pub(super) arena: Arena,
    /// By process; none for a zombie.
    pub(super) plans: Vec<Option<Plan>>,
    pub(super) pass: u64,
    /// The `PR_SET_THP_DISABLE` to go back to, while huge pages are off for the pages to be written.
    unsettled: Option<u64>,
}

pub(super) struct Plan {
    pub table: Table,
    pub calls: u64,
    pub on_failure: u64,
}

/// The arena of a zygote whose staging area starts at `staging`.
pub(crate) fn arena_around(staging: u64, plan: &memory::Plan) -> Range<u64> {
    staging - STAGING_OFFSET..staging + plan.capacity
}

pub(super) fn tables(blueprint: &Blueprint) -> impl Iterator<Item = Option<Table>> {
    let mut planner = TablePlanner::default();
    blueprint.image.processes.iter().map(move |process| Some(planner.plan(process.living()?, blueprint)))
}

impl Staged {
    /// The caller must have one thread, and no restartable sequence registered. `earlier` is what it has inherited,
    /// if it is a copy of another zygote. Restored processes get no capability beyond `ceiling`. `pass` lets
    /// calls through the sandbox's filters.
    pub fn new(blueprint: Blueprint, earlier: Option<Self>, ceiling: u64, pass: u64) -> Result<Self> {
        let (arena, inherited) = match earlier {
            Some(earlier) => (earlier.arena, earlier.blueprint.plan),
            None => {
                // Forks then share this page too. Where the kernel refuses, each is given the code by its tracer.
                KernelPages::install_code().or_debug("share the injected code");
                let range = arena_around(find_room(&blueprint)? + STAGING_OFFSET, &blueprint.plan);
                (Arena::reserve(range).context("reserving addresses for a zygote")?, memory::Plan::default())
            }
        };
        let staging = arena.range().start + STAGING_OFFSET;
        open_windows(&arena, staging, &blueprint, &inherited).context("mapping a zygote's memory")?;

        // Advice against huge pages would stay on the memory for good.
        let unsettled =
            sys::huge_page_refusal(None).and_then(|usual| sys::huge_page_refusal(Some(1)).map(|_| usual)).ok();

        let status = proc::Fields::read("/proc/self/status")?;
        let (builder, signals) = (Credentials::capture(&status, 0)?, crate::signals::changed(&status)?);
        let mut script = Script::new(arena.range().start + SCRIPTS_OFFSET);
        let mut plans = Vec::new();
        for ((process, table), placements) in
            blueprint.image.processes.iter().zip(tables(&blueprint)).zip(&blueprint.plan.placements)
        {
            let (Some(living), Some(table)) = (process.living(), table) else {
                plans.push(None);
                continue;
            };
            let number_of = |file, writable| table.mapped[&(file, writable)];
            let parking = arena.range().start + PARKING_OFFSET;
            let rings = arena.range().start + RINGS_OFFSET;
            let source =
                Source { arena: arena.range(), parking, rings, pass, staging, placements, number_of: &number_of };
            let mut calls = Vec::new();
            living.memory.restore(&source, &mut script, &mut calls)?;
            // Now and not with the rest of the arena: it may hold the pages of descendants, which take a while to drop.
            calls.push(Call::new(libc::SYS_munmap, [staging, blueprint.plan.capacity]));
            let writer = ScriptWriter {
                image: &blueprint.image,
                living,
                table: &table,
                builder: &builder,
                signals,
                ceiling,
                pass,
            };
            let (calls, on_failure) = writer.finish(process.kin.pid, &mut script, calls);
            plans.push(Some(Plan { table, calls, on_failure }));
        }
        ensure!((script.contents().len() as u64) < RINGS_OFFSET - SCRIPTS_OFFSET, "the image has too many mappings");
        arena.clear(script.base()..staging)?;
        arena.map(
            script.base()..(script.base() + script.contents().len() as u64 + 1).next_multiple_of(sys::page_size()),
            script.contents(),
        )?;
        Ok(Self { births: blueprint.image.births()?, blueprint, arena, plans, pass, unsettled })
    }

    /// Where [`crate::Refill::write`] is to write the pages.
    pub fn staging(&self) -> u64 {
        self.arena.range().start + STAGING_OFFSET
    }

    /// Allows huge pages again. Call this once the pages are written.
    pub fn settle(&mut self) {
        if let Some(usual) = self.unsettled.take() {
            sys::huge_page_refusal(Some(usual)).or_debug("allow huge pages again");
        }
    }

    pub(super) fn ring_parking(&self) -> u64 {
        self.arena.range().start + RINGS_OFFSET
    }

    pub fn image(&self) -> &Image {
        &self.blueprint.image
    }
}

pub(super) fn moved_by(staging: u64, offsets: Range<u64>) -> Range<u64> {
    staging + offsets.start..staging + offsets.end
}

/// Turns the windows that are `inherited` into those of the blueprint, but for the pages that they lack.
fn open_windows(arena: &Arena, staging: u64, blueprint: &Blueprint, inherited: &memory::Plan) -> Result<()> {
    let place = |window: &Window| moved_by(staging, window.offsets());
    for window in inherited.windows.iter().filter(|window| !blueprint.plan.has(window)) {
        arena.clear(place(window))?;
    }
    for offsets in &blueprint.surplus {
        arena.advise(moved_by(staging, offsets.clone()), Advice::LinuxDontNeed)?;
    }
    for window in blueprint.plan.windows.iter().filter(|window| !inherited.has(window)) {
        match &window.file {
            Some((host_mapping, offset)) => arena.map_file(place(window), &host_mapping.open()?, *offset)?,
            None => arena.map_zeros(place(window), window.is_reserved)?,
        }
    }
    let is_allowed =
        || proc::read("/sys/kernel/mm/transparent_hugepage/enabled").is_ok_and(|it| !it.contains("[never]"));
    for block in if !blueprint.dense.is_empty() && is_allowed() { &blueprint.dense[..] } else { &[] } {
        arena.make_huge(moved_by(staging, block.clone())).or_debug("ask for huge pages");
    }
    Ok(())
}

/// An address for the arena that neither this process nor any of the image's uses.
fn find_room(blueprint: &Blueprint) -> Result<u64> {
    let image = &blueprint.image;
    let ours = Maps::read(std::process::id() as i32)?.0.into_iter().map(|mapping| mapping.range);
    let mut used: Vec<_> =
        image.living().flat_map(|living| living.memory.occupied(&image.kernel)).chain(ours).collect();
    used.push(address_space_end()..address_space_end());
    used.sort_by_key(|range| range.start);
    let (mut widest, mut end) = (0..0, 0);
    for range in used {
        if range.start.saturating_sub(end) > widest.end - widest.start {
            widest = end..range.start;
        }
        end = end.max(range.end);
    }
    let spare = (widest.end - widest.start).checked_sub(blueprint.plan.capacity + 4 * STAGING_OFFSET);
    let spare = spare.context("the processes leave no room in the address space to restore them from")?;
    Ok((widest.start + spare / 2 + 1).next_multiple_of(STAGING_OFFSET))
}

struct ScriptWriter<'a> {
    image: &'a Image,
    living: &'a Living,
    table: &'a Table,
    builder: &'a Credentials,
    /// Those whose actions the zygote has changed.
    signals: u64,
    ceiling: u64,
    pass: u64,
}

impl ScriptWriter<'_> {
    fn restore_thread(&self, thread: &Thread, pid: i32, script: &mut Script, calls: &mut Vec<Call>) {
        thread.restore(pid, self.builder, self.ceiling, script, calls);
        let mut confining = Vec::new();
        self.image.confinement.restore(thread.confinement, self.pass, &self.table.rulesets, script, &mut confining);
        calls.extend(confining.into_iter().map(|call| call.with_pass(self.pass)));
    }

    /// Adds all that follows the memory. Returns where the calls are, and where those for a failure are.
    fn finish(&self, pid: i32, script: &mut Script, mut calls: Vec<Call>) -> (u64, u64) {
        use libc::{CLONE_FILES, CLONE_FS, CLONE_SIGHAND, CLONE_SYSVSEM, CLONE_THREAD, CLONE_VM};
        let report = self.table.report as u64;
        let ready = [Call::new(libc::SYS_write, [report, script.value(0u8), 1]), Call::new(libc::SYS_ppoll, [])];
        let ready = ready.map(|call| call.with_pass(self.pass));
        self.table.restore(self.living, script, &mut calls);
        calls.extend(self.table.claim_leases(&self.image.files));
        self.living.attributes.restore_early(self.signals, script, &mut calls);
        calls.extend(self.living.adjustments.iter().map(|adjustment| adjustment.restore(script)));

        // Only a process with one thread can join a time namespace, so this is as far as it gets ahead of its start.
        calls.extend([
            ready[0],
            Call::new(libc::SYS_read, [report, script.value(0u8), 1]),
            Call::new(libc::SYS_setns, [self.table.clocks as u64, libc::CLONE_NEWTIME as u64]),
        ]);
        if self.living.was_continued {
            let (set, no_wait) = (script.value(1u64 << (libc::SIGCONT - 1)), script.value([0u64; 2]));
            calls.push(Call::new(libc::SYS_rt_sigtimedwait, [set, 0, no_wait, size_of::<u64>() as u64]).may_fail());
        }
        calls.extend(self.living.settings.iter().map(|setting| setting.restore(script)));

        let leader = self.living.threads.iter().find(|thread| thread.tid == pid);
        for thread in self.living.threads.iter().filter(|thread| thread.tid != pid) {
            let mut own = Vec::new();
            self.restore_thread(thread, pid, script, &mut own);
            own.extend(ready);
            let arguments = CloneArgs {
                flags: (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM) as u64,
                // The runner needs no stack, and takes the stack pointer for the thread's calls.
                stack: script.calls(&own) - 1,
                stack_size: 1,
                set_tid: script.value(thread.tid),
                set_tid_size: 1,
                ..CloneArgs::default()
            };
            calls
                .push(Call::new(libc::SYS_clone3, [script.value(arguments), size_of::<CloneArgs>() as u64, self.pass]));
        }
        self.living.attributes.restore_late(pid, script, &mut calls);
        match leader {
            Some(leader) => self.restore_thread(leader, pid, script, &mut calls),
            None => self.living.threads[0].credentials.restore(self.builder, self.ceiling, script, &mut calls),
        }
        let claims = Table::claim(self.living, &self.image.files).chain(self.table.claim_leases(&self.image.files));
        calls.extend(claims.map(|call| call.with_pass(self.pass)));
        calls.extend(if leader.is_some() { ready.to_vec() } else { vec![Call::new(libc::SYS_exit, [0])] });

        // The runner fills in the address of the call that failed.
        let tell = Call::new(libc::SYS_write, [report, 0, size_of::<Call>() as u64]).may_fail();
        (
            script.calls(&calls),
            script.calls(&[tell, Call::new(libc::SYS_exit_group, [1])].map(|call| call.with_pass(self.pass))),
        )
    }
}
