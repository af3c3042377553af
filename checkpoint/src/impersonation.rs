//! The kernel notes who makes some things. A restore makes those under the ids that they were first made with.

use anyhow::Result;
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, CapabilitiesSecureBits};

/// Runs `work` with this effective uid and gid, and all of our capabilities. Without root there are no other ids.
pub fn as_user<T>(ids: Option<(u32, u32)>, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let ours = (process::geteuid(), process::getegid());
    let theirs = ids.map_or(ours, |(uid, gid)| (Uid::from_raw(uid), Gid::from_raw(gid)));
    if ours == theirs || !ours.0.is_root() {
        return work();
    }
    let switch =
        |(uid, gid)| thread::set_thread_res_gid(None, gid, None).and(thread::set_thread_res_uid(None, uid, None));
    let (bits, dumpable) = (thread::capabilities_secure_bits()?, process::dumpable_behavior()?);
    thread::set_capabilities_secure_bits(bits | CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let outcome = switch(theirs).map_err(anyhow::Error::from).and_then(|()| work());
    switch(ours)?;
    thread::set_capabilities_secure_bits(bits)?;
    process::set_dumpable_behavior(dumpable)?;
    outcome
}
