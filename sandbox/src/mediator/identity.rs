//! Keeps `stat` answering with the device and inode numbers that a restored process remembers for its files.
//!
//! Only a process from before the fork remembers any. It is told apart by where its calls come from: a program
//! that starts later has its code at other addresses, so its calls never leave the kernel, unless files
//! have [nominal owners](owners) to be shown.

use std::collections::HashMap;
use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Result, ensure};
use coppice_trace::{IdMap, Owner};
use rustix::fs::{major, makedev, minor};

use super::{Caller, Reply, owners};
use crate::sys;

/// Device and inode number.
pub type Identity = (u64, u64);

/// For calls from `code`, the file `real` is to look like `apparent`.
pub struct Alias {
    pub code: Range<u64>,
    pub real: Identity,
    pub apparent: Identity,
    /// Whether the other files of its device are to be on the apparent device too.
    pub speaks_for_device: bool,
}

#[derive(Default)]
struct View {
    files: HashMap<Identity, Identity>,
    /// The other way round.
    taken: HashMap<Identity, Identity>,
    devices: HashMap<u64, u64>,
}

#[derive(Default)]
pub struct Views(Vec<(Range<u64>, View)>);

impl Views {
    pub fn new(aliases: impl IntoIterator<Item = Alias>) -> Self {
        let mut views = HashMap::<_, View>::new();
        for alias in aliases {
            let view = views.entry(alias.code).or_default();
            view.files.insert(alias.real, alias.apparent);
            view.taken.insert(alias.apparent, alias.real);
            if alias.speaks_for_device {
                view.devices.insert(alias.real.0, alias.apparent.0);
            }
        }
        Self(views.into_iter().collect())
    }

    pub fn apparent(&self, code: u64, real: Identity) -> Identity {
        let Some((_, view)) = self.0.iter().find(|(range, _)| range.contains(&code)) else { return real };
        if let Some(apparent) = view.files.get(&real) {
            return *apparent;
        }
        // An inode number may have been given out again. Such a file takes the number that the held one has now.
        let mut apparent = (view.devices.get(&real.0).copied().unwrap_or(real.0), real.1);
        for _ in 0..view.taken.len() {
            let Some(holder) = view.taken.get(&apparent) else { break };
            apparent.1 = holder.1;
        }
        apparent
    }
}

/// The daemon reads a file's owner in its own user namespace. `offset` is that of the uid, which the gid follows.
fn show_owner_inside(words: &mut [u64], offset: usize, ids: IdMap, nominal: Option<Owner>) {
    let fields = &mut bytemuck::cast_slice_mut::<_, u32>(words)[offset / size_of::<u32>()..][..2];
    let Owner { uid, gid } =
        nominal.unwrap_or(Owner { uid: ids.uid_inside(fields[0]), gid: ids.gid_inside(fields[1]) });
    fields.copy_from_slice(&[uid, gid]);
}

pub fn answer(caller: &Caller, views: &Views) -> Result<Reply> {
    let (arguments, code) = (caller.call.data.args, caller.call.data.instruction_pointer);
    let (route, follow) = caller.subject_route()?;
    let (flags, buffer) = match caller.number() {
        libc::SYS_statx => (arguments[2] as i32, arguments[4]),
        libc::SYS_newfstatat => (arguments[3] as i32, arguments[2]),
        libc::SYS_fstat => (libc::AT_EMPTY_PATH, arguments[1]),
        _ => (0, arguments[1]),
    };
    let (file, walked) = if route.path.as_os_str().is_empty() {
        ensure!(flags & libc::AT_EMPTY_PATH != 0, "the kernel refuses an empty path");
        (route.into_file(follow)?, None)
    } else if follow && route.own_descriptor().is_some() {
        (caller.subject()?, None)
    } else {
        (route.open(&route.path, follow)?, Some(route))
    };

    let (mut stat, nominal) = (sys::raw_stat(&file)?, owners::of(caller.context, &file)?);
    let (device, inode) = views.apparent(code, (stat[0], stat[1]));
    if (device, inode) == (stat[0], stat[1]) && nominal.is_none() {
        return Ok(Reply::GoOn);
    }
    // Few calls get this far, and reading the caller's rights costs more than all the rest.
    if let Some(route) = walked {
        let reached = caller.with_its_rights(&caller.status()?, || route.into_file(follow))??;
        ensure!(sys::raw_stat(&reached)?[..2] == stat[..2], "it was replaced meanwhile");
    }
    if caller.number() == libc::SYS_statx {
        const INODE: usize = 4;
        const DEVICE: usize = 17;
        let mut statx = sys::raw_statx(&file, arguments[3] as u32)?;
        debug_assert_eq!(makedev(statx[DEVICE] as u32, (statx[DEVICE] >> 32) as u32), stat[0]);
        (statx[INODE], statx[DEVICE]) = (inode, u64::from(major(device)) | u64::from(minor(device)) << 32);
        show_owner_inside(&mut statx, offset_of!(libc::statx, stx_uid), caller.context.ids, nominal);
        caller.write(buffer, bytemuck::bytes_of(&statx))?;
    } else {
        (stat[0], stat[1]) = (device, inode);
        show_owner_inside(&mut stat, offset_of!(libc::stat, st_uid), caller.context.ids, nominal);
        caller.write(buffer, bytemuck::bytes_of(&stat))?;
    }
    Ok(Reply::Done(Ok(0)))
}
