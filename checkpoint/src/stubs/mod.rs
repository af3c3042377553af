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
pub mod pages;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
pub use in_place::patch_sigaction;

use crate::STUB_PASS;
use crate::arch::stub;
use crate::freeze::Task;
use crate::memory::Maps;
use crate::script::Call;
use crate::signals::Action;

/// The first words of a stub.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Always [`STUB_PASS`].
    pub signature: u64,
    /// The address after the system call that the stub was made for.
    pub site: u64,
    /// The `sa_restorer` of the actions that it wraps.
    pub restorer: u64,
}

/// Has a thread that is stopped in `rt_sigaction` make that call through a stub, or failing that as it is.
pub fn divert(task: &mut Task, pass: u64) -> Result<()> {
    match prepare(task, pass) {
        Ok(stub) => task.registers.divert_to(stub),
        Err(_) => {
            let [signal, new, old, size, ..] = task.registers.arguments();
            let call = Call::new(libc::SYS_rt_sigaction, [signal, new, old, size, STUB_PASS]);
            let result = task.make_call(call.with_pass(pass))?;
            task.registers.finish_call(result);
        }
    }
    Ok(())
}

/// Finds or makes a stub for the thread's call, and returns its address.
fn prepare(task: &mut Task, pass: u64) -> Result<u64> {
    let (tracee, site, [_, new, ..]) = (task.tracee, task.registers.ip(), task.registers.arguments());
    let restorer = (new != 0).then(|| tracee.read::<Action>(new)).transpose()?.map(stub::restorer);
    let (maps, before_site) = (Maps::read(tracee.0)?, site - 8);
    // Another thread could run a half-written jump.
    let may_patch = restorer.is_some()
        && task.status.number::<u32>("Threads")? == 1
        && maps.0.iter().any(|mapping| mapping.range.contains(&before_site) && !mapping.is_shared);
    let patchable = tracee.read(before_site).ok().filter(|bytes| may_patch && stub::is_patchable(*bytes));

    let will_do = |header: &Header| {
        restorer.is_none_or(|restorer| restorer == header.restorer)
            && (patchable.is_none() && stub::SERVES_ANY_SITE || header.site == site)
    };
    let stubs = || {
        let paddings = maps.0.iter().filter(|mapping| mapping.is_libc_code()).map(in_place::place_in);
        let headers = paddings.chain(pages::candidates(&maps)).map(|place| (place, tracee.read::<Header>(place).ok()));
        headers.filter_map(|(place, header)| Some((place, header.filter(|it| it.signature == STUB_PASS)?)))
    };
    let stub = match stubs().find(|(_, header)| will_do(header)) {
        Some((known, _)) => known,
        None => {
            // A call that only asks needs one too, for an action that `SA_RESETHAND` has parted from its own stub.
            let restorer = restorer.or_else(|| stubs().map(|(_, header)| header.restorer).find(|it| *it != 0));
            let header = Header { signature: STUB_PASS, site, restorer: restorer.unwrap_or(0) };
            let page = pages::map(task, stub::place_near(&maps, site), pass)?;
            pages::write(tracee, page, &stub::code(header, page).context("it has no room near its code")?)?;
            page
        }
    };
    if let Some(bytes) = patchable.and_then(|bytes| stub::patched(bytes, site, stub)) {
        tracee.poke(before_site, u64::from_ne_bytes(bytes))?;
    }
    Ok(stub)
}
