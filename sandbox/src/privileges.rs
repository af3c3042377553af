//! The capabilities that building a sandbox takes, and the few that are left inside it.

use std::os::fd::AsFd;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result};
use caps::{CapSet, Capability, CapsHashSet};
use coppice_trace::{IdRange, Owner};
use rustix::process::{DumpableBehavior, WaitOptions, geteuid, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use crate::{subordinate, sys};

/// Why [`gain_privileges`] got no subordinate ids.
static LACK_OF_RANGE: OnceLock<String> = OnceLock::new();

/// Enough for `su`, `chown`, package managers and `sshd`.
const KEPT_BY_ROOT: CapabilitySet = {
    use CapabilitySet as C;
    C::CHOWN
        .union(C::DAC_OVERRIDE)
        .union(C::FOWNER)
        .union(C::FSETID)
        .union(C::KILL)
        .union(C::SETGID)
        .union(C::SETUID)
        .union(C::SETPCAP)
        .union(C::SETFCAP)
        .union(C::NET_BIND_SERVICE)
        .union(C::SYS_CHROOT)
};

/// The capabilities that a process in a sandbox can ever have.
pub fn capability_ceiling() -> u64 {
    if geteuid().is_root() { KEPT_BY_ROOT.bits() } else { 0 }
}

/// Whether this process's capabilities hold only inside a user namespace.
pub fn is_rootless() -> bool {
    static IS_ROOTLESS: LazyLock<bool> = LazyLock::new(|| {
        let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        !map.split_ascii_whitespace().eq(["0", "0", "4294967295"])
    });
    *IS_ROOTLESS
}

/// Gives this process what it takes to make sandboxes. For an ordinary user that is a user namespace, in which
/// they keep their own uid and have their subordinate ids, if any. Call it before starting any thread.
pub fn gain_privileges() -> Result<()> {
    let held = caps::read(None, CapSet::Effective)?;
    if held.contains(&Capability::CAP_SYS_ADMIN) && held.contains(&Capability::CAP_SYS_PTRACE) {
        return Ok(());
    }
    match subordinate::enter() {
        Ok(range) => range.make_current(),
        Err(lack) => {
            LACK_OF_RANGE.get_or_init(|| format!("{lack:#}"));
            let own = Owner::current();
            enter_user_namespace(own).context("making a user namespace")?;
        }
    }
    // Helpers are started by `exec`, which keeps only ambient capabilities.
    let all: CapsHashSet = caps::read(None, CapSet::Permitted)?;
    caps::set(None, CapSet::Inheritable, &all)?;
    Ok(caps::set(None, CapSet::Ambient, &all)?)
}

/// After [`gain_privileges`]: why an image has only one user, if that is so.
pub fn lack_of_other_users() -> Option<&'static str> {
    let has_others = IdRange::current().is_some() || coppice_trace::has_other_users();
    (!has_others)
        .then(|| LACK_OF_RANGE.get().map_or("coppice was started in a user namespace that has no others", |lack| lack))
}

/// Moves this process to a new user namespace, unless `map` fails to give that its ids. More than one id can only be mapped
/// from outside, so a child makes the namespace and `map` gets its pid. The caller must have one thread.
pub(crate) fn enter_mapped_by(map: impl FnOnce(i32) -> Result<()>) -> Result<()> {
    let (until_closed, hold) = std::io::pipe()?;
    let child = sys::start_idle_in_user_namespace(until_closed.as_fd(), hold.as_fd())?;
    let pid = child.as_raw_pid();
    let users = map(pid).and_then(|()| Ok(std::fs::File::open(format!("/proc/{pid}/ns/user"))?));
    drop(hold);
    match rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty())) {
        // It is reaped already if `SIGCHLD` is ignored.
        Ok(_) | Err(rustix::io::Errno::CHILD) => {}
        Err(errno) => return Err(errno.into()),
    }
    Ok(rustix::thread::move_into_link_name_space(users?.as_fd(), None)?)
}

/// Moves this process to a new user namespace, in which it has the ids `inside` and nobody else has any.
pub(crate) fn enter_user_namespace(inside: Owner) -> Result<()> {
    let Owner { uid, gid } = Owner::current();
    sys::unshare(UnshareFlags::NEWUSER)?;
    let set =
        |name, value: &str| std::fs::write(format!("/proc/self/{name}"), value).context(format!("writing its {name}"));
    set("setgroups", "deny")?;
    set("uid_map", &format!("{} {uid} 1", inside.uid))?;
    set("gid_map", &format!("{} {gid} 1", inside.gid))
}

pub(crate) fn lower_ceiling() -> Result<()> {
    for bit in (0..64).map(|bit| 1 << bit).filter(|bit| capability_ceiling() & bit == 0) {
        match rustix::thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(bit)) {
            // Past the last one that this kernel knows.
            Err(rustix::io::Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    let held = rustix::thread::capabilities(None)?;
    Ok(rustix::thread::set_capabilities(None, CapabilitySets { inheritable: CapabilitySet::empty(), ..held })?)
}

/// Leaves a sandbox's init no more capable than the processes in it, and out of their reach.
pub fn give_up_privileges() -> Result<()> {
    let kept = CapabilitySet::from_bits_retain(capability_ceiling()) & rustix::thread::capabilities(None)?.permitted;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets)?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
