//! Signal handlers, and signals that are still to be delivered.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::STUB_PASS;
use crate::freeze::Task;
use crate::inject::Batch;
use crate::proc::Fields;
use crate::script::{Call, Script};
use crate::sys::ptrace::Siginfo;

const MASK_BYTES: u64 = 8;

/// The kernel's `sigaction`: handler, flags, restorer and mask.
pub type Action = [u64; 4];

/// The actions that differ from the default, by signal. They are as the kernel has them, wrapped by a stub or not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handlers(Vec<(u64, Action)>);

fn catchable() -> impl Iterator<Item = u64> {
    (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(&(*signal as i32)))
}

impl Handlers {
    pub fn ask(batch: &mut Batch, task: &Task) -> Result<impl FnOnce(&Batch) -> Self + use<>> {
        // Only for `SIGCHLD` do flags matter without a handler.
        let changed = changed(&task.status)? | 1 << (libc::SIGCHLD - 1);
        let ask = |signal| {
            (
                signal,
                batch.ask::<Action>(|old| Call::new(libc::SYS_rt_sigaction, [signal, 0, old, MASK_BYTES, STUB_PASS])),
            )
        };
        let slots: Vec<_> = catchable().filter(|signal| changed >> (signal - 1) & 1 == 1).map(ask).collect();
        Ok(|batch: &Batch| {
            let actions = slots.into_iter().map(|(signal, slot)| (signal, batch.answer(slot)));
            Self(actions.filter(|(_, action)| *action != Action::default()).collect())
        })
    }

    /// `inherited` has a bit for each signal whose action the zygote has changed.
    pub fn restore(&self, inherited: u64, script: &mut Script, calls: &mut Vec<Call>) {
        let reset =
            catchable().filter(|signal| inherited >> (signal - 1) & 1 == 1).map(|signal| (signal, Action::default()));
        for (signal, action) in reset.chain(self.0.iter().copied()) {
            calls.push(Call::new(libc::SYS_rt_sigaction, [signal, script.value(action), 0, MASK_BYTES, STUB_PASS]));
        }
    }
}

/// A bit for each signal that a process handles or ignores.
pub fn changed(status: &Fields) -> Result<u64> {
    Ok(status.radix("SigCgt", 16)? | status.radix("SigIgn", 16)?)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pending(Vec<Siginfo>);

fn number(info: &Siginfo) -> u64 {
    info[0] & 0xffff_ffff
}

impl Pending {
    /// The signals for this thread or, with `shared`, for any thread of its process.
    pub fn capture(task: &Task, shared: bool) -> Result<Self> {
        let mut queued = task.tracee.queued_signals(shared)?;
        // A signal can be pending without details, when the queue was full.
        let set = task.status.radix(if shared { "ShdPnd" } else { "SigPnd" }, 16)?;
        for signal in catchable().filter(|signal| set >> (signal - 1) & 1 == 1) {
            if !queued.iter().any(|info| number(info) == signal) {
                queued.push(std::array::from_fn(|word| if word == 0 { signal } else { 0 }));
            }
        }
        queued.retain(|info| catchable().any(|signal| signal == number(info)));
        Ok(Self(queued))
    }

    pub fn contains(&self, signal: i32) -> bool {
        self.0.iter().any(|info| number(info) == signal as u64)
    }

    /// The thread that makes these calls must be `tid`, or the leader if there is none: only to itself may a
    /// process send a signal in another's name.
    pub fn restore(&self, pid: i32, tid: Option<i32>, script: &mut Script, calls: &mut Vec<Call>) {
        for info in &self.0 {
            let (signal, info) = (number(info), script.value(*info));
            calls.push(match tid {
                Some(tid) => Call::new(libc::SYS_rt_tgsigqueueinfo, [pid as u64, tid as u64, signal, info]),
                None => Call::new(libc::SYS_rt_sigqueueinfo, [pid as u64, signal, info]),
            });
        }
    }
}
