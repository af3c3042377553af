//! Reads and writes a stopped thread's state.
//!
//! Before a stop, this kernel forgets that the thread was in a system call. It rewinds one that is to be made again, and
//! keeps the reason to itself. So the call is worked out from the instructions around the thread's. On the way back the
//! thread makes it once more, for the kernel to skip, and is given its result there: only then do signals end it as usual.

use std::io;

use anyhow::Result;
use coppice_trace::codec;

use super::{INSTRUCTION_BYTES, Registers, SVC, calls, vectors};
use crate::STUB_PASS;
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::script::Call;
use crate::sys::checked;
use crate::sys::ptrace::{Siginfo, Tracee};
use crate::waits::{INTERRUPTED, RESTART, RESTART_FROM_BLOCK, RESTART_UNLESS_HANDLED};

const GENERAL: u32 = 1;
const SYSTEM_CALL: u32 = 0x404;
/// A signal's frame has the registers within this of its top.
const FRAME_BYTES: usize = 8 << 10;

impl Tracee {
    /// The general registers. They show no system call until [`take_over`] has worked it out.
    pub fn registers(self) -> io::Result<Registers> {
        let mut bytes = [0; Registers::KERNEL_BYTES];
        self.register_set(GENERAL, &mut bytes).map(|used| Registers::from_kernel(&bytes[..used]))
    }

    pub fn set_registers(self, registers: Registers) -> io::Result<()> {
        self.set_register_set(SYSTEM_CALL, &(registers.syscall().unwrap_or(-1) as i32).to_ne_bytes())?;
        self.set_register_set(GENERAL, &bytemuck::bytes_of(&registers)[..Registers::KERNEL_BYTES])
    }

    /// The first argument of its last system call.
    /// The kernel tells it only for a stop in seccomp, so this stop is said to be one.
    fn first_argument(self) -> io::Result<u64> {
        let code = libc::SIGTRAP | libc::PTRACE_EVENT_SECCOMP << 8;
        let (mut reason, mut call) = (Siginfo::default(), [0u64; 5]);
        reason[..2].copy_from_slice(&[libc::SIGTRAP as u64, code as u64]);
        // SAFETY: the kernel reads a `siginfo`.
        checked(unsafe { libc::ptrace(libc::PTRACE_SETSIGINFO, self.0, 0, &raw const reason) })?;
        // SAFETY: the kernel fills no more of a `ptrace_syscall_info` than the size that it is given.
        checked(unsafe { libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, self.0, size_of_val(&call), &raw mut call) })?;
        Ok(call[4])
    }

    /// Resumes it until it enters a system call, which neither a filter nor the kernel will see.
    fn resume_until_skipped_call(self) -> io::Result<()> {
        const PTRACE_SYSEMU: libc::c_uint = 31;
        // SAFETY: only numbers are passed.
        checked(unsafe { libc::ptrace(PTRACE_SYSEMU, self.0, 0u64, 0u64) }).map(drop)
    }
}

/// What injected calls would destroy, besides the general registers.
#[derive(Default)]
pub struct Kept {
    vectors: vectors::Sets,
    /// The thread is just after a call, in which it wasn't seen to wait.
    is_doubtful: bool,
}

/// Completes the state of a thread that has just stopped. `seen` is its `syscall` file from just before.
pub fn take_over(task: &mut Task, seen: Option<&str>) -> Result<()> {
    let (tracee, mut registers) = (task.tracee, task.registers);
    let may_call = registers.is_64_bit() && u16::try_from(registers.number()).is_ok();
    let is_call = |address| may_call && tracee.read::<u32>(address).is_ok_and(|instruction| instruction == SVC);
    if is_call(registers.ip()) {
        registers.set_ip(registers.ip() + INSTRUCTION_BYTES);
        task.registers = registers.after_call(registers.result() as u64);
        task.registers.set_result(RESTART);
        let reason = reason_for_restart(task)?;
        task.registers.set_result(reason);
    } else if is_call(registers.ip().wrapping_sub(INSTRUCTION_BYTES)) {
        task.registers = registers.after_call(tracee.first_argument()?);
        let words = task.registers.arguments().into_iter().chain([registers.sp(), registers.ip()]);
        let line = words.fold(registers.number().to_string(), |line, word| format!("{line} {word:#x}"));
        task.kept.is_doubtful = seen.map(str::trim_end) != Some(&line);
    } else if registers.is_64_bit() {
        task.kept.vectors = vectors::volatile(tracee)?;
    }
    Ok(())
}

/// The result with which the kernel would have rewound the thread's call.
///
/// The call may not have begun. That is as good as `RESTART`, since a stub stands between the kernel and any handler
/// that would end it.
fn reason_for_restart(task: &mut Task) -> Result<i64> {
    let (number, arguments) = (task.registers.number(), task.registers.arguments());
    let (may_keep_a_deadline, otherwise) = match number {
        libc::SYS_restart_syscall if arguments[4] != STUB_PASS => return Ok(RESTART_FROM_BLOCK),
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep => (true, RESTART_UNLESS_HANDLED),
        libc::SYS_futex => (arguments[3] != 0, RESTART),
        libc::SYS_ppoll
        | libc::SYS_pselect6
        | libc::SYS_rt_sigsuspend
        | libc::SYS_msgrcv
        | libc::SYS_msgsnd
        | calls::IO_PGETEVENTS => (false, RESTART_UNLESS_HANDLED),
        _ => (false, RESTART),
    };
    if !may_keep_a_deadline {
        return Ok(otherwise);
    }
    skip_call(task)?;
    Ok(if task.tracee.registers()?.number() == libc::SYS_restart_syscall { RESTART_FROM_BLOCK } else { otherwise })
}

/// Takes a thread to the end of the call that is its next instruction, without that being made.
fn skip_call(task: &mut Task) -> Result<()> {
    task.tracee.set_signal_mask(!0)?;
    task.run_to_call(Tracee::resume_until_skipped_call)?;
    task.run_to_call(Tracee::resume_until_call)
}

/// Clears the call of a thread that only seems to be in one.
/// A thread that is back from a signal handler looks like one that the stop has taken out of its call. But the handler's
/// frame is still there, with the same registers.
pub fn confirm_call(task: &mut Task, site: &Site) -> Result<()> {
    if !task.kept.is_doubtful || !is_cut_short(&task.registers) || task.status.radix("SigCgt", 16)? == 0 {
        return Ok(());
    }
    let mut batch = Batch::new(site);
    let alternate = batch.on_thread(0).ask::<[u64; 3]>(|stack| Call::new(libc::SYS_sigaltstack, [0, stack]));
    batch.run(std::slice::from_mut(task))?;
    let has_frame = |top: u64| {
        const PART: usize = 512;
        let (mut bytes, start) = ([0; FRAME_BYTES + PART], top.saturating_sub(FRAME_BYTES as u64) & !(PART as u64 - 1));
        // The stack may end sooner.
        (start..).step_by(PART).zip(bytes.chunks_mut(PART)).for_each(|(at, part)| _ = task.tracee.read_bytes(at, part));
        memchr::memmem::find(&bytes, task.registers.saved_bytes()).is_some()
    };
    let [stack, _, size] = batch.answer(alternate);
    if has_frame(task.registers.sp()) || size != 0 && has_frame(stack.wrapping_add(size)) {
        task.registers.set_syscall(-1);
    }
    Ok(())
}

fn is_cut_short(registers: &Registers) -> bool {
    matches!(registers.result(), INTERRUPTED | 1..)
}

/// Leaves the thread stopped, and ready to go on with its task's registers.
pub fn put_back(task: &mut Task) -> Result<()> {
    let (tracee, registers) = (task.tracee, task.registers);
    match (registers.syscall(), registers.result()) {
        (None, _) => vectors::write(tracee, &task.kept.vectors)?,
        (_, RESTART) => return Ok(tracee.set_registers(registers.rewound())?),
        // The kernel learns the first argument here, which it needs for a restart, and so does the next stop.
        _ => {
            tracee.set_registers(registers.rewound())?;
            skip_call(task)?;
        }
    }
    Ok(tracee.set_registers(registers)?)
}

pub fn extended_registers(task: &Task) -> Result<Vec<u8>> {
    Ok(codec::pack(&(vectors::lasting(task.tracee)?, &task.kept.vectors)))
}

pub fn set_extended_registers(task: &mut Task, bytes: &[u8]) -> Result<()> {
    let lasting;
    (lasting, task.kept.vectors) = codec::unpack("a thread's registers", bytes)?;
    Ok(vectors::write(task.tracee, &lasting)?)
}
