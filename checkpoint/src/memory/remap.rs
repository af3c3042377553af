//! Maps a file afresh for a stopped process. After overlayfs has copied a file up, an earlier map of it still shows the
//! lower file, and so does a new map of an earlier descriptor.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Mapping, Maps, regions};
use crate::files::locks;
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::script::Call;

/// Replaces each of the process's read-only shared maps of this file.
pub fn renew_maps(site: &Site, tasks: &mut [Task], path: &Path) -> Result<()> {
    let pid = tasks[0].tracee.0;
    let maps = Maps::read(pid)?;
    let is_stale = |mapping: &Mapping| mapping.is_shared && mapping.name.path() == path && !mapping.may_write(pid);
    if !maps.0.iter().any(is_stale) {
        return Ok(());
    }
    let advice = maps.advice(pid)?;
    let calls = |number| {
        let renew = |(mapping, advice): (&Mapping, u16)| {
            let (Range { start, end }, flags) = (mapping.range.clone(), (libc::MAP_SHARED | libc::MAP_FIXED) as u64);
            let arguments = [start, end - start, mapping.protection.into(), flags, number, mapping.offset];
            [Call::new(libc::SYS_mmap, arguments)].into_iter().chain(regions::advise(start..end, advice))
        };
        maps.0.iter().zip(advice).filter(|(mapping, _)| is_stale(mapping)).flat_map(renew).collect()
    };
    with_file_opened_again(site, tasks, 0, path, calls).map(drop)
}

/// Makes the `mmap` that a thread is stopped in, with a new descriptor for its file. Returns the call's result.
pub fn map_afresh(site: &Site, tasks: &mut [Task], thread: usize, path: &Path) -> Result<i64> {
    let [address, length, protection, flags, _, offset] = tasks[thread].registers.arguments();
    let call = |number| vec![Call::new(libc::SYS_mmap, [address, length, protection, flags, number, offset])];
    with_file_opened_again(site, tasks, thread, path, call)
}

/// Runs the calls that `calls` makes of a descriptor for the file, and returns the result of the first.
fn with_file_opened_again(
    site: &Site,
    tasks: &mut [Task],
    thread: usize,
    path: &Path,
    calls: impl FnOnce(u64) -> Vec<Call>,
) -> Result<i64> {
    let pid = tasks[thread].tracee.0;
    // Closing any descriptor of a file drops the process's POSIX locks on it. All who could take them are stopped.
    let locks = locks::of_process_on(pid, path)?;
    let below_its_root = Path::new("/").join(path.strip_prefix(std::fs::read_link(format!("/proc/{pid}/root"))?)?);

    let mut opening = Batch::new(site);
    let name = opening.script().bytes(&[below_its_root.as_os_str().as_encoded_bytes(), &[0]].concat());
    let open = Call::new(libc::SYS_openat, [libc::AT_FDCWD as u64, name, libc::O_RDONLY as u64]);
    let ticket = opening.on_thread(thread).call(open);
    opening.run(tasks)?;
    let number = opening.result(ticket)?;

    let mut batch = Batch::new(site);
    let tickets: Vec<_> = calls(number).into_iter().map(|call| batch.on_thread(thread).call(call)).collect();
    batch.call(Call::new(libc::SYS_close, [number]));
    for (descriptor, lock) in locks {
        let call = lock.restore(descriptor, batch.script());
        batch.call(call);
    }
    batch.run(tasks)?;
    let result = batch.result(*tickets.first().context("there was no call to make")?);
    Ok(result.map_or_else(|error| -i64::from(error.raw_os_error().unwrap_or(libc::EIO)), |value| value as i64))
}
