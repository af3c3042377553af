//! Settings of a thread or a process that few programs change. Most are asked for only once a call has set them.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use coppice_trace::{IdMap, LogFailure};
use libc::{PR_MCE_KILL, PR_MCE_KILL_GET, PR_SET_MEMORY_MERGE, PR_SET_TSC};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use crate::files::rights;
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::inventory::List;
use crate::notes::Notes;
use crate::script::{Call, Script};
use crate::sys::page_size;
use crate::{obstacle, proc};

const PR_GET_SPECULATION_CTRL: i32 = 52;
const PR_SET_SPECULATION_CTRL: i32 = 53;
const IOPRIO_WHO_PROCESS: u64 = 1;
const IOPRIO_CLASS_RT: u64 = 1;
const NO_LOGIN: u32 = u32::MAX;

type Nodes = [u64; 16];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Setting {
    TimeStampCounter(u64),
    MemoryErrors(u64),
    Speculation { kind: u64, control: u64 },
    IoPriority(u64),
    MemoryPolicy { mode: u64, nodes: Nodes },
    MergesMemory,
    LocksFuture { on_fault: bool },
    Tracer(u64),
}

type Answer = Box<dyn FnOnce(&Batch) -> Option<Setting>>;

/// Asks for the settings of the batch's present thread.
pub fn ask_thread(batch: &mut Batch, notes: &Notes) -> impl FnOnce(&Batch) -> Vec<Setting> + use<> {
    let mut answers: Vec<Answer> = Vec::new();
    if notes.was_set(List::Prctl, PR_SET_TSC) {
        let mode = batch.ask::<u32>(|mode| Call::prctl(libc::PR_GET_TSC, mode));
        answers.push(Box::new(move |batch| {
            // It stays zero where the kernel has no such setting.
            Some(batch.answer(mode).into()).filter(|mode| *mode != 0).map(Setting::TimeStampCounter)
        }));
    }
    if notes.was_set(List::Prctl, PR_MCE_KILL) {
        let policy = batch.call(Call::prctl(PR_MCE_KILL_GET, 0));
        answers.push(Box::new(move |batch| batch.result(policy).ok().map(Setting::MemoryErrors)));
    }
    for kind in (0..3).filter(|_| notes.was_set(List::Prctl, PR_SET_SPECULATION_CTRL)) {
        const IS_CHOSEN_BY_THREADS: u64 = 1;
        let state = batch.call(Call::prctl(PR_GET_SPECULATION_CTRL, kind));
        answers.push(Box::new(move |batch| {
            let state = batch.result(state).ok().filter(|state| state & IS_CHOSEN_BY_THREADS != 0)?;
            Some(Setting::Speculation { kind, control: state & !IS_CHOSEN_BY_THREADS })
        }));
    }
    if notes.was_set(List::Calls, libc::SYS_ioprio_set) {
        let priority = batch.call(Call::new(libc::SYS_ioprio_get, [IOPRIO_WHO_PROCESS, 0]));
        answers.push(Box::new(move |batch| batch.result(priority).ok().filter(|it| *it != 0).map(Setting::IoPriority)));
    }
    if notes.was_set(List::Calls, libc::SYS_set_mempolicy) {
        let mode = batch.script().value(0u32);
        let nodes = batch.ask(|to| Call::new(libc::SYS_get_mempolicy, [mode, to, 8 * size_of::<Nodes>() as u64]));
        answers.push(Box::new(move |batch| {
            let mode = Some(batch.read::<u32>(mode)).filter(|mode| *mode != 0)?;
            Some(Setting::MemoryPolicy { mode: mode.into(), nodes: batch.answer(nodes) })
        }));
    }
    |batch| answers.into_iter().filter_map(|answer| answer(batch)).collect()
}

/// The settings of a whole process, which the host calls `pid`.
pub fn of_process(site: &Site, tasks: &mut [Task], pid: i32, notes: &Notes) -> Result<Vec<Setting>> {
    let mut settings = Vec::from_iter(notes.tracers.get(&pid).copied().map(Setting::Tracer));
    if notes.was_set(List::Prctl, PR_SET_MEMORY_MERGE) {
        let merges = site.call(tasks, Call::prctl(libc::PR_GET_MEMORY_MERGE, 0))?;
        settings.extend(matches!(merges, Ok(1)).then_some(Setting::MergesMemory));
    }
    if notes.was_set(List::Calls, libc::SYS_mlockall) {
        settings.extend(future_locks(site, tasks)?);
    }
    Ok(settings)
}

/// Whether `mlockall` locks future mappings.
/// Only a new mapping shows that: a locked page can't be dropped, and is there at once unless it waits for a fault.
fn future_locks(site: &Site, tasks: &mut [Task]) -> Result<Option<Setting>> {
    let (access, kind) = (libc::PROT_READ as u64, (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64);
    let page = site.call(tasks, Call::new(libc::SYS_mmap, [0, page_size(), access, kind, u64::MAX]))?;
    let page = page.map_err(|_| obstacle::passing("had no room for one more page of memory"))?;
    let mut batch = Batch::new(site);
    let is_there = batch.on_thread(0).ask::<u8>(|to| Call::new(libc::SYS_mincore, [page, page_size(), to]));
    let dropped = batch.call(Call::new(libc::SYS_madvise, [page, page_size(), libc::MADV_DONTNEED as u64]));
    batch.call(Call::new(libc::SYS_munmap, [page, page_size()]));
    batch.run(tasks)?;
    Ok(batch.result(dropped).is_err().then(|| Setting::LocksFuture { on_fault: batch.answer(is_there) & 1 == 0 }))
}

impl Setting {
    /// The call that sets it again. Those that may fail are about hardware, or about a process, that a fork may lack.
    pub fn restore(&self, script: &mut Script) -> Call {
        let prctl = |option: i32, a, b| Call::new(libc::SYS_prctl, [option as u64, a, b]);
        match *self {
            Self::TimeStampCounter(mode) => prctl(PR_SET_TSC, mode, 0),
            Self::MemoryErrors(policy) => prctl(PR_MCE_KILL, libc::PR_MCE_KILL_SET as u64, policy),
            Self::Speculation { kind, control } => prctl(PR_SET_SPECULATION_CTRL, kind, control).may_fail(),
            // No branch may choose this class, so it was the daemon's.
            Self::IoPriority(priority) if priority >> 13 & 7 == IOPRIO_CLASS_RT => Call::new(libc::SYS_getpid, []),
            Self::IoPriority(priority) => Call::new(libc::SYS_ioprio_set, [IOPRIO_WHO_PROCESS, 0, priority]).may_fail(),
            Self::MemoryPolicy { mode, nodes } => {
                Call::new(libc::SYS_set_mempolicy, [mode, script.value(nodes), 8 * size_of::<Nodes>() as u64])
                    .may_fail()
            }
            Self::MergesMemory => prctl(PR_SET_MEMORY_MERGE, 1, 0),
            Self::LocksFuture { on_fault } => Call::new(
                libc::SYS_mlockall,
                [(libc::MCL_FUTURE | if on_fault { libc::MCL_ONFAULT } else { 0 }) as u64],
            ),
            Self::Tracer(pid) => prctl(libc::PR_SET_PTRACER, pid, 0).may_fail(),
        }
    }
}

/// What a process has written to its files under `/proc`. None is what it inherited from the daemon.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcFiles {
    oom_score_adj: Option<i32>,
    coredump_filter: Option<u32>,
    loginuid: Option<u32>,
}

/// The daemon's own. A file that this kernel lacks is None.
static INHERITED: LazyLock<[Option<String>; 4]> =
    LazyLock::new(|| FILES.map(|name| proc::read(&format!("/proc/self/{name}")).ok()));
const FILES: [&str; 4] = ["oom_score_adj", "coredump_filter", "loginuid", "attr/current"];

impl ProcFiles {
    pub fn capture(pid: i32, leads_a_session: bool, ids: IdMap) -> Result<Self> {
        let changed = |index: usize| -> Result<_> {
            let Some(inherited) = &INHERITED[index] else { return Ok(None) };
            let own = proc::read(&format!("/proc/{pid}/{}", FILES[index]))?;
            Ok((own != *inherited).then(|| own.trim_matches(['\n', '\0']).to_owned()))
        };
        // AppArmor names some programs without confining them.
        if let Some(label) = changed(3)?.filter(|label| !label.ends_with("unconfined)") && label != "unconfined") {
            return Err(obstacle::held(format!("the security label {label}")));
        }
        if leads_a_session && let Ok(group) = proc::read(&format!("/proc/{pid}/autogroup")) {
            ensure!(group.is_empty() || group.ends_with(" nice 0\n"), obstacle::held("an autogroup with a nice value"));
        }
        let inside = |uid| if uid == NO_LOGIN { uid } else { ids.uid_inside(uid) };
        Ok(Self {
            oom_score_adj: changed(0)?.as_deref().map(proc::parse).transpose()?,
            coredump_filter: changed(1)?.map(|mask| u32::from_str_radix(&mask, 16)).transpose()?,
            loginuid: changed(2)?.as_deref().map(proc::parse).transpose()?.map(inside),
        })
    }

    /// Runs in the new process.
    pub fn restore(&self) -> Result<()> {
        let write = |name: &str, value: String| {
            std::fs::write(format!("/proc/self/{name}"), value).with_context(|| format!("setting its {name}"))
        };
        if let Some(score) = self.oom_score_adj {
            // With this capability the score would also become the least that the process may choose.
            let written = rights::without(CapabilitySet::SYS_RESOURCE, || write("oom_score_adj", score.to_string()))?;
            // No sandbox can be safer from the OOM killer than this daemon may be.
            written.or_debug("restore an OOM score");
        }
        if let Some(uid) = self.loginuid {
            // Under a daemon that has a login of its own, no sandbox can have another.
            write("loginuid", uid.to_string()).or_debug("restore a login");
        }
        self.coredump_filter.map_or(Ok(()), |mask| write("coredump_filter", format!("{mask:#x}")))
    }
}
