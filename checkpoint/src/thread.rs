//! What the kernel keeps for each thread.

use anyhow::{Context, Result, ensure};
use coppice_trace::codec;
use serde::{Deserialize, Serialize};

use crate::arch::{self, Registers};
use crate::confinement::{self, LayerId};
use crate::credentials::Credentials;
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::notes::Notes;
use crate::obstacle;
use crate::script::{Call, Script};
use crate::signals::Pending;
use crate::tuning::{self, Setting};
use crate::waits::{self, Wait};

const ROBUST_LIST_HEAD_BYTES: u64 = 24;
/// The kernel's `sched_attr`, in its first version.
type Scheduling = [u32; 12];
/// The same with the least and the most of a CPU that the thread asks for.
type WithClamps = [u32; 14];
type Affinity = [u64; 16];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    pub tid: i32,
    pub name: [u8; 16],
    pub credentials: Credentials,
    /// The topmost of the seccomp filters and Landlock rulesets that it has put on itself.
    pub confinement: Option<LayerId>,
    /// As the image's architecture has them.
    #[serde(deserialize_with = "codec::was::<4, [u64; 27], _, _>")]
    registers: Vec<u64>,
    #[serde(with = "serde_bytes")]
    extended_registers: Vec<u8>,
    wait: Option<Wait>,
    signal_mask: u64,
    pending: Pending,
    /// Address, flags and size.
    alternate_stack: [u64; 3],
    /// Address, size and signature.
    rseq: [u64; 3],
    robust_list: u64,
    clear_child_tid: u64,
    parent_death_signal: i32,
    personality: u64,
    timer_slack: u64,
    scheduling: Scheduling,
    /// None where the thread may run wherever coppice does.
    affinity: Option<Affinity>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    settings: Vec<Setting>,
}

/// A thread stopped inside a restartable sequence must resume at its abort handler. The kernel would see to
/// that, but not after the thread has run injected calls.
pub fn abort_restartable_sequence(task: &mut Task) -> Result<()> {
    let area = task.tracee.rseq()?;
    if area.address != 0
        && let section @ 1.. = task.tracee.read::<u64>(area.address + 8)?
        && let [_, start, length, abort] = task.tracee.read::<[u64; 4]>(section)?
        && task.registers.ip().wrapping_sub(start) < length
    {
        task.registers.set_ip(abort);
    }
    Ok(())
}

fn our_affinity() -> Affinity {
    static OURS: std::sync::LazyLock<Affinity> = std::sync::LazyLock::new(|| {
        let set = rustix::thread::sched_getaffinity(None).unwrap_or_default();
        std::array::from_fn(|word| (0..64).map(|bit| u64::from(set.is_set(word * 64 + bit)) << bit).sum())
    });
    *OURS
}

impl Thread {
    pub fn ask(
        batch: &mut Batch,
        wait: Option<Wait>,
        notes: &Notes,
    ) -> impl FnOnce(&Batch, &Task) -> Result<Self> + use<> {
        let name = batch.ask(|name| Call::prctl(libc::PR_GET_NAME, name));
        let alternate_stack = batch.ask(|stack| Call::new(libc::SYS_sigaltstack, [0, stack]));
        let robust_list = batch.ask::<[u64; 2]>(|head| Call::new(libc::SYS_get_robust_list, [0, head, head + 8]));
        let clear_child_tid = batch.ask(|address| Call::prctl(libc::PR_GET_TID_ADDRESS, address));
        let parent_death_signal = batch.ask(|signal| Call::prctl(libc::PR_GET_PDEATHSIG, signal));
        let scheduling =
            batch.ask::<WithClamps>(|to| Call::new(libc::SYS_sched_getattr, [0, to, size_of::<WithClamps>() as u64]));
        let settings = tuning::ask_thread(batch, notes);
        let affinity = batch.ask(|to| Call::new(libc::SYS_sched_getaffinity, [0, size_of::<Affinity>() as u64, to]));
        let secure_bits = batch.call(Call::prctl(libc::PR_GET_SECUREBITS, 0));
        let timer_slack = batch.call(Call::prctl(libc::PR_GET_TIMERSLACK, 0));
        let personality = batch.call(Call::new(libc::SYS_personality, [u32::MAX.into()]));
        let confinement = batch.call(confinement::question());
        move |batch, task| {
            let rseq = task.tracee.rseq()?;
            let [mut scheduling @ .., least, most] = batch.answer(scheduling);
            scheduling[0] = size_of::<Scheduling>() as u32;
            let is_usual = matches!((least, most), (0, 0 | 1024) | (1024, 1024));
            ensure!(is_usual, obstacle::held("a clamp on its use of the CPU"));
            Ok(Self {
                tid: task.status.number("NSpid")?,
                name: batch.answer(name),
                credentials: Credentials::capture(&task.status, batch.result(secure_bits)?)?,
                confinement: confinement::top_layer(batch.result(confinement)),
                registers: bytemuck::cast_slice(&[task.registers]).to_vec(),
                extended_registers: arch::extended_registers(task)?,
                wait,
                signal_mask: task.signal_mask,
                pending: Pending::capture(task, false)?,
                alternate_stack: batch.answer(alternate_stack),
                rseq: [rseq.address, rseq.size.into(), rseq.signature.into()],
                robust_list: batch.answer(robust_list)[0],
                clear_child_tid: batch.answer(clear_child_tid),
                parent_death_signal: batch.answer(parent_death_signal),
                personality: batch.result(personality)?,
                timer_slack: batch.result(timer_slack)?,
                scheduling,
                settings: settings(batch),
                affinity: Some(batch.answer(affinity)).filter(|set| *set != our_affinity()),
            })
        }
    }

    /// What the new thread does for itself, once its process has its memory.
    pub fn restore(&self, pid: i32, builder: &Credentials, ceiling: u64, script: &mut Script, calls: &mut Vec<Call>) {
        let [stack, flags, size] = self.alternate_stack;
        let flags = flags & !(libc::SS_ONSTACK as u64);
        calls.extend([
            Call::prctl(libc::PR_SET_NAME, script.value(self.name)),
            Call::new(libc::SYS_sigaltstack, [script.value([stack, flags, size])]),
            Call::new(libc::SYS_set_robust_list, [self.robust_list, ROBUST_LIST_HEAD_BYTES]),
            Call::new(libc::SYS_set_tid_address, [self.clear_child_tid]),
            Call::new(libc::SYS_personality, [self.personality]),
            Call::prctl(libc::PR_SET_TIMERSLACK, self.timer_slack),
            // This daemon may run at a lower priority, or on other CPUs, than the one that took the step.
            Call::new(libc::SYS_sched_setattr, [0, script.value(self.scheduling)]).may_fail(),
        ]);
        if let Some(set) = self.affinity {
            let set = script.value(set);
            calls.push(Call::new(libc::SYS_sched_setaffinity, [0, size_of::<Affinity>() as u64, set]).may_fail());
        }
        calls.extend(self.settings.iter().map(|setting| setting.restore(script)));
        let [address, size, signature] = self.rseq;
        if address != 0 {
            calls.push(Call::new(libc::SYS_rseq, [address, size, 0, signature]));
        }
        self.pending.restore(pid, Some(self.tid), script, calls);
        self.credentials.restore(builder, ceiling, script, calls);
    }

    /// The call that sets the parent-death signal, which comes last.
    /// A change of credentials would clear the signal, and a first thread that exits again would set it off.
    pub fn ask_for_parent_death_signal(&self) -> Option<Call> {
        (self.parent_death_signal != 0).then(|| Call::prctl(libc::PR_SET_PDEATHSIG, self.parent_death_signal as u64))
    }

    fn registers(&self) -> Option<Registers> {
        bytemuck::try_pod_read_unaligned(bytemuck::cast_slice(&self.registers)).ok()
    }

    pub fn has_deadline(&self) -> bool {
        self.registers().is_some_and(|registers| waits::has_deadline(&registers, self.wait))
    }

    /// What its tracer does for it at the very end.
    pub fn hand_over(&self, task: &mut Task, site: &Site) -> Result<()> {
        task.registers = self.registers().context("its registers are another processor's")?;
        task.signal_mask = self.signal_mask;
        arch::set_extended_registers(task, &self.extended_registers)?;
        self.wait.map_or(Ok(()), |wait| waits::restart(task, site, wait))
    }
}
