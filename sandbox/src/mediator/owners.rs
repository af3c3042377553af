//! Gives files their [nominal owners](nominal_owner) in a sandbox with one user, so that programs see what a machine would show.

use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_trace::{IdMap, Owner, nominal_owner};
use rustix::fs::{AtFlags, XattrFlags};
use rustix::io::Errno;

use super::Caller;
use super::caller::MediatorContext;

/// A file's nominal owner. None for a file that is the only user's, and in a sandbox with several.
pub fn of(context: &MediatorContext, file: &OwnedFd) -> Result<Option<Owner>> {
    if !matches!(context.ids, IdMap::Sole(_)) {
        return Ok(None);
    }
    let mut value = [0; 32];
    let length = context.by_path(file, |path| rustix::fs::getxattr(path, nominal_owner::ATTRIBUTE, &mut value))?;
    Ok(length.ok().and_then(|length| nominal_owner::decode(&value[..length])))
}

/// Makes root's `chown`, whose ids are the arguments with these indexes.
pub fn change(caller: &Caller, [uid, gid]: [u32; 2]) -> Result<rustix::io::Result<i64>> {
    let file = caller.subject()?;
    let old = of(caller.context, &file)?.unwrap_or(Owner::ROOT);
    let given = |index: u32| Some(caller.call.data.args[index as usize] as u32).filter(|id| *id != u32::MAX);
    let new = Owner { uid: given(uid).unwrap_or(old.uid), gid: given(gid).unwrap_or(old.gid) };
    // This has the call's other effects, such as clearing set-id bits, and its errors.
    if let Err(errno) = rustix::fs::chownat(&file, "", None, None, AtFlags::EMPTY_PATH) {
        return Ok(Err(errno));
    }
    let note = |path: &str| match new {
        _ if new == old => Ok(()),
        Owner::ROOT => rustix::fs::removexattr(path, nominal_owner::ATTRIBUTE),
        _ => rustix::fs::setxattr(
            path,
            nominal_owner::ATTRIBUTE,
            nominal_owner::encode(new).as_bytes(),
            XattrFlags::empty(),
        ),
    };
    Ok(match caller.context.by_path(&file, note)? {
        // It is of a kind that can have no attribute.
        Ok(()) | Err(Errno::PERM | Errno::OPNOTSUPP) => Ok(0),
        Err(errno) => Err(errno),
    })
}

/// Whether the call sets or removes the attribute itself, as a program does that copies all of a file's attributes.
pub fn touches_the_attribute(caller: &Caller) -> Result<bool> {
    use libc::{SYS_fremovexattr, SYS_fsetxattr, SYS_lremovexattr, SYS_lsetxattr, SYS_removexattr, SYS_setxattr};
    let calls = [SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr];
    Ok(calls.contains(&caller.number()) && caller.text(caller.call.data.args[1])? == *nominal_owner::ATTRIBUTE)
}
