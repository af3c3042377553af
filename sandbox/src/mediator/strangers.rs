//! Notices the calls that name a user or group which the sandbox lacks, since what follows is not what a machine would do.
//!
//! A root that is its sandbox's only user can give a file to nobody else, nor become anyone. Package managers and
//! `tar` stop at that error, so there such a call succeeds, and changes at most a [nominal owner](super::owners). Root's
//! `chown` beyond a range succeeds too, and changes nothing.

use anyhow::Result;
use coppice_trace::{AnyId, IdMap, Owner};

use super::{Caller, Reply};
use crate::filter::{FILE_CHANGES, ID_CHANGES};

/// The kernel's limits.
const MAX_GROUPS: usize = 65_536;

/// A call for which the sandbox lacks an id.
pub struct Attempt {
    pub reply: Reply,
    /// It completes a sentence about the branch. None where the result doesn't depend on it.
    pub reason: Option<String>,
}

/// None unless the call needs a user or group that the sandbox lacks.
pub fn answer(caller: &Caller, ids: IdMap) -> Result<Option<Attempt>> {
    let (number, arguments) = (caller.number(), caller.call.data.args);
    let is_sole_root = matches!(ids, IdMap::Sole(Owner { uid: 0, .. }));
    let pretence = || if is_sole_root { Reply::Done(Ok(0)) } else { Reply::GoOn };
    let lacked = |named: Vec<AnyId>| named.into_iter().find(|id| ids.lacks(*id));
    let path = || caller.context.path_of(&caller.subject()?).map(|path| path.display().to_string());

    let (deed, id, reply) = match number {
        libc::SYS_setgroups if arguments[0] as u32 as usize <= MAX_GROUPS => {
            let list = caller.read_bytes(arguments[1], arguments[0] as u32 as usize * size_of::<u32>())?;
            match lacked(list.as_chunks().0.iter().map(|gid| AnyId::Group(u32::from_ne_bytes(*gid))).collect()) {
                Some(id) => ("join".to_owned(), id, pretence()),
                None => return Ok(Some(Attempt { reply: pretence(), reason: None })),
            }
        }
        libc::SYS_setxattr | libc::SYS_lsetxattr | libc::SYS_fsetxattr => {
            if !caller.text(arguments[1])?.to_string_lossy().starts_with("system.posix_acl_") {
                return Ok(None);
            }
            let acl = caller.read_bytes(arguments[2], (arguments[3] as usize).min(coppice_trace::disk::XATTR_MAX))?;
            let Some(id) = lacked(AnyId::all_in_acl(&acl).collect()) else { return Ok(None) };
            (format!("open {} to", path()?), id, Reply::GoOn)
        }
        libc::SYS_execve => return Ok(Some(Attempt { reply: Reply::GoOn, reason: set_id_program(caller)? })),
        _ => {
            let Some((_, uids, gids)) = ID_CHANGES.iter().find(|(known, ..)| *known == number) else { return Ok(None) };
            let at = |index: &u32| arguments[*index as usize] as u32;
            let named = uids.iter().map(at).map(AnyId::User).chain(gids.iter().map(at).map(AnyId::Group));
            let Some(id) = lacked(named.collect()) else { return Ok(None) };
            let deed = match FILE_CHANGES.contains(&number).then(path) {
                None => "become".to_owned(),
                Some(Ok(path)) => format!("give {path} to"),
                // For a file that isn't there, the kernel has the right error.
                Some(Err(error)) if error.downcast_ref() == Some(&rustix::io::Errno::NOENT) => return Err(error),
                Some(Err(_)) => "give a file to".to_owned(),
            };
            let is_roots_gift = FILE_CHANGES.contains(&number) && caller.status()?.may_give_files_away();
            (deed, id, if is_roots_gift { Reply::Done(Ok(0)) } else { pretence() })
        }
    };
    let program = caller.status()?.name;
    let is_routine = is_apt(caller) || FILE_CHANGES.contains(&number) && is_unpacking(caller);
    let reason = (!is_routine).then(|| format!("had {program} try to {deed} {}", ids.explain(id)));
    Ok(Some(Attempt { reply, reason }))
}

/// apt gives its logs to a group and its downloads to `_apt`, and installs the same packages whether or not that works.
fn is_apt(caller: &Caller) -> bool {
    caller.executable().is_ok_and(|program| {
        program.starts_with("/usr/lib/apt") || ["/usr/bin/apt", "/usr/bin/apt-get"].iter().any(|apt| program == **apt)
    })
}

/// Whether the caller is `tar`, `dpkg` or a package's script.
/// As root, these give each file to whoever packed it, and nothing but `stat` is likely to tell.
fn is_unpacking(caller: &Caller) -> bool {
    caller.executable().is_ok_and(|program| ["tar", "dpkg"].iter().any(|name| program.ends_with(name)))
        || caller.has_variable("DPKG_MAINTSCRIPT_NAME").unwrap_or(false)
}

/// What to report of an `execve`, if it runs a set-id program.
/// Every file is the only user's, so such a program gains nothing, and may give up before it asks for any id.
fn set_id_program(caller: &Caller) -> Result<Option<String>> {
    let file = caller.route(None, Some(0))?.into_file(true)?;
    if rustix::fs::fstat(&file)?.st_mode & (libc::S_ISUID | libc::S_ISGID) == 0 {
        return Ok(None);
    }
    let program = caller.context.path_of(&file)?;
    Ok(Some(format!(
        "ran the set-id program {}, and without root or subordinate ids a branch has only one user",
        program.display()
    )))
}
