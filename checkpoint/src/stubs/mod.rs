//! Signal stubs, which keep a handler without `SA_RESTART` from failing a mediated call with `EINTR`.
//!
//! Any signal interrupts a call that the mediator has yet to receive, and the kernel then goes by the handler's flags.
//! So it is given every handler with `SA_RESTART`, behind a trampoline. Where the program's own flags lack that, the
//! trampoline asks the mediator whether the call is one that a signal interrupts, and if so ends it with `EINTR`.
//!
//! A stub has the trampoline, and a stand-in for `rt_sigaction` that wraps and unwraps actions. It lies in the process's
//! own memory, so a step captures it with the rest. The call site is patched to jump there, which spares later calls
//! the mediator. One that can't be patched is diverted to the stub each time.

mod in_place;

use anyhow::{Context, Result, bail, ensure};
pub use in_place::patch_sigaction;

use crate::STUB_PASS;
use crate::arch::PAGE;
use crate::arch::stub::{self, Header};
use crate::freeze::{self, Task};
use crate::memory::{Mapping, Maps};
use crate::script::Call;
use crate::signals::Action;
use crate::sys::ptrace::Stop;

const PROTECTION: i32 = libc::PROT_READ | libc::PROT_EXEC;
/// Neighbouring stubs merge into one mapping. A longer one is a compiler's.
const MOST_PAGES: u64 = 16;

/// Has a thread that is stopped in `rt_sigaction` make that call through a stub, or failing that as it is.
pub fn divert(task: &mut Task, pass: u64) -> Result<()> {
    match prepare(task, pass) {
        Ok(stub) => task.registers.divert_to(stub),
        Err(_) => {
            let [signal, new, old, size, ..] = task.registers.arguments();
            let call = Call::new(libc::SYS_rt_sigaction, [signal, new, old, size, STUB_PASS]);
            let result = make_call(task, call.with_pass(pass))?;
            task.registers.finish_call(result);
        }
    }
    Ok(())
}

/// Finds or makes a stub for the thread's call, and returns its address.
fn prepare(task: &mut Task, pass: u64) -> Result<u64> {
    let (tracee, site, [_, new, ..]) = (task.tracee, task.registers.ip(), task.registers.arguments());
    let restorer = (new != 0).then(|| tracee.read::<Action>(new)).transpose()?.map(|[_, _, restorer, _]| restorer);
    let (maps, before_site) = (Maps::read(tracee.0)?, site - 8);
    // Another thread could run a half-written jump.
    let may_patch = restorer.is_some()
        && task.status.number::<u32>("Threads")? == 1
        && maps.0.iter().any(|mapping| mapping.range.contains(&before_site) && !mapping.is_shared);
    let patchable = tracee.read(before_site).ok().filter(|bytes| may_patch && stub::is_patchable(*bytes));

    let will_do = |header: Header| {
        header.signature == STUB_PASS
            && restorer.is_none_or(|restorer| restorer == header.restorer)
            && (patchable.is_none() || header.site == site)
    };
    let pages = maps.0.iter().filter(may_hold_stubs).flat_map(|mapping| mapping.range.clone().step_by(PAGE as usize));
    let paddings = maps.0.iter().filter(|mapping| mapping.is_libc_code()).map(in_place::place_in);
    let stub = match paddings.chain(pages).find(|place| tracee.read(*place).is_ok_and(will_do)) {
        Some(known) => known,
        None => make(task, Header { signature: STUB_PASS, site, restorer: restorer.unwrap_or(0) }, pass)?,
    };
    if let Some(bytes) = patchable.and_then(|bytes| stub::patched(bytes, site, stub)) {
        tracee.poke(before_site, u64::from_ne_bytes(bytes))?;
    }
    Ok(stub)
}

fn may_hold_stubs(mapping: &&Mapping) -> bool {
    mapping.is_named("")
        && i32::from(mapping.protection) == PROTECTION
        && mapping.range.end - mapping.range.start <= MOST_PAGES * PAGE
}

fn make(task: &mut Task, header: Header, pass: u64) -> Result<u64> {
    // Left to itself, the kernel puts it among the libraries. A program's own code lies far below those.
    const LIBRARIES: u64 = 0x7000_0000_0000;
    const LOWEST: u64 = 1 << 20;
    let hint = if header.site >= LIBRARIES { 0 } else { header.site.saturating_sub(1 << 30).max(LOWEST) & !(PAGE - 1) };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let call = Call::new(libc::SYS_mmap, [hint, PAGE, PROTECTION as u64, flags as u64]);
    let page = make_call(task, call.with_pass(pass))?;
    ensure!(page > 0, "it has no room for a stub");
    // The signature goes last, since another thread's call may be looking for a stub.
    for (index, word) in stub::code(header).as_chunks().0.iter().enumerate().rev() {
        task.tracee.poke(page as u64 + 8 * index as u64, u64::from_ne_bytes(*word))?;
    }
    Ok(page as u64)
}

/// Unlike a batch, this borrows no memory, so the process's other threads can go on running.
fn make_call(task: &mut Task, call: Call) -> Result<i64> {
    task.tracee.set_signal_mask(!0)?;
    task.tracee.set_registers(task.registers.calling(call.number, call.arguments))?;
    for _ in ["entry", "exit"] {
        loop {
            task.tracee.resume_until_call()?;
            match freeze::next_stop(task.tracee).context("it didn't finish a call")? {
                Stop::Signal(libc::SIGTRAP) => break,
                Stop::Signal(signal) => task.deferred.push(signal),
                Stop::Interrupted { .. } => {}
                Stop::Gone => bail!("it was killed"),
            }
        }
    }
    Ok(task.tracee.registers()?.result())
}
