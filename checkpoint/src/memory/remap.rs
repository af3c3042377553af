//! Maps a file afresh for a stopped process. After overlayfs has copied a file up, an earlier map of it still shows the
//! lower file, and so does a new map of an earlier descriptor.

use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_trace::disk;
use coppice_trace::disk::path_to;
use rustix::fs::OFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::{Mapping, Maps, regions};
use crate::files::{self, locks};
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::script::Call;

/// Replaces each of the process's read-only shared maps of the file at this path under `root`.
pub fn renew_maps(site: &Site, tasks: &mut [Task], root: BorrowedFd, path: &Path) -> Result<()> {
    let pid = tasks[0].tracee.0;
    let maps = Maps::read(pid)?;
    let is_stale = |mapping: &Mapping| mapping.is_shared && mapping.name.path() == path && !mapping.may_write(pid);
    if !maps.0.iter().any(is_stale) {
        return Ok(());
    }
    let (advice, file) = (maps.advice(pid)?, files::open_inside(root, path, OFlags::NONBLOCK)?);
    let calls = |number| {
        let renew = |(mapping, advice): (&Mapping, u16)| {
            let (Range { start, end }, flags) = (mapping.range.clone(), (libc::MAP_SHARED | libc::MAP_FIXED) as u64);
            let arguments = [start, end - start, mapping.protection.into(), flags, number, mapping.offset];
            [Call::new(libc::SYS_mmap, arguments)].into_iter().chain(regions::advise(start..end, advice))
        };
        maps.0.iter().zip(advice).filter(|(mapping, _)| is_stale(mapping)).flat_map(renew).collect()
    };
    with_descriptor(site, tasks, 0, file.as_fd(), calls).map(drop)
}

/// Makes the `mmap` that a thread is stopped in, with a new descriptor for its file. Returns the call's result.
pub fn map_afresh(site: &Site, tasks: &mut [Task], thread: usize) -> Result<i64> {
    let [address, length, protection, flags, number, offset] = tasks[thread].registers.arguments();
    let old = files::borrow(tasks[thread].tracee.0, number as i32)?;
    // It is opened with our rights, and so must give no more than the old one.
    let is_readable = (rustix::fs::fcntl_getfl(&old)? & (OFlags::ACCMODE | OFlags::PATH)).is_empty();
    ensure!(
        is_readable && disk::file_type(&rustix::fs::fstat(&old)?).is_file(),
        "it is no file that is open for reading"
    );
    let file = File::open(path_to(&old))?;
    let call = |number| vec![Call::new(libc::SYS_mmap, [address, length, protection, flags, number, offset])];
    with_descriptor(site, tasks, thread, file.as_fd(), call)
}

/// Sends a process a descriptor, and returns its number there. The process may have lost the right to open the file,
/// or the way to it.
pub fn hand_over(site: &Site, tasks: &mut [Task], thread: usize, file: BorrowedFd) -> Result<u64> {
    let mut pairing = Batch::new(site);
    let kind = (libc::SOCK_DGRAM | libc::SOCK_NONBLOCK) as u64;
    let ends = pairing.script().value([0u32; 2]);
    let ticket = pairing.on_thread(thread).call(Call::new(libc::SYS_socketpair, [libc::AF_UNIX as u64, kind, 0, ends]));
    pairing.run(tasks)?;
    pairing.result(ticket)?;
    let ends: [u32; 2] = pairing.script().read(ends);

    let sent = files::borrow(tasks[thread].tracee.0, ends[0] as i32).and_then(|end| {
        let (files, mut space) = ([file], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        Ok(rustix::net::sendmsg(end, &[], &mut control, SendFlags::empty())?)
    });
    let mut receiving = Batch::new(site);
    // A `cmsghdr` of two words with the descriptor after it, and a `msghdr` that has nothing else.
    let control = receiving.script().value([0u64; 3]);
    let message = receiving.script().value([0, 0, 0, 0, control, size_of::<[u64; 3]>() as u64, 0]);
    let ticket = receiving.on_thread(thread).call(Call::new(libc::SYS_recvmsg, [ends[1].into(), message]));
    for end in ends {
        receiving.call(Call::new(libc::SYS_close, [end.into()]));
    }
    receiving.run(tasks)?;
    sent?;
    receiving.result(ticket)?;
    let [length, _, number]: [u64; 3] = receiving.script().read(control);
    ensure!(length != 0, "it has no room for a descriptor");
    Ok(number)
}

/// Runs the calls that `calls` makes of the process's own descriptor for `file`, and returns the result of the first.
fn with_descriptor(
    site: &Site,
    tasks: &mut [Task],
    thread: usize,
    file: BorrowedFd,
    calls: impl FnOnce(u64) -> Vec<Call>,
) -> Result<i64> {
    // Closing any descriptor of a file drops the process's POSIX locks on it. All who could take them are stopped.
    let locks = locks::of_process_on(tasks[thread].tracee.0, &std::fs::read_link(path_to(&file))?)?;
    let number = hand_over(site, tasks, thread, file)?;

    let mut batch = Batch::new(site);
    let tickets: Vec<_> = calls(number).into_iter().map(|call| batch.on_thread(thread).call(call)).collect();
    batch.call(Call::new(libc::SYS_close, [number]));
    for (descriptor, lock) in locks {
        let call = lock.restore(descriptor, batch.script());
        batch.call(call);
    }
    batch.run(tasks)?;
    Ok(batch.raw_result(*tickets.first().context("there was no call to make")?))
}
