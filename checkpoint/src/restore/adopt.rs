//! The tracer's part: takes the scaffolding away, gives each thread its registers, and lets go.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::RecvFlags;
use rustix::net::sockopt::{self, Timeout};

use super::{PATIENCE, stage};
use crate::capture::Tracker;
use crate::files::{self, Table};
use crate::freeze::{self, Member};
use crate::image::Living;
use crate::inject::{Batch, Site};
use crate::memory::{Loaded, Watch};
use crate::script::Call;

impl Tracker {
    /// Finishes the restore of `loaded`, whose holder has its pages at `staging`. The processes run on return.
    /// After an error the sandbox must be ended.
    pub fn adopt(&mut self, loaded: &Loaded, staging: u64, report: &OwnedFd) -> Result<()> {
        let image = loaded.blueprint().image();
        freeze::as_tracer(|| {
            await_threads(report, image.living().map(|living| living.threads.len()).sum())?;
            let mut members = freeze::freeze(self.init);
            // Children first, since a parent waits for its stopped ones.
            let tables: Vec<_> = stage::tables(image).collect();
            for ((index, process), table) in image.processes.iter().enumerate().zip(tables).rev() {
                let (Some(living), Some(table)) = (process.living(), table) else { continue };
                let member = members.iter_mut().find(|member| member.pid == process.kin.pid);
                let adopted = member.context("it ended").and_then(|member| {
                    let watch = finish(member, living, &table, loaded, index, staging)?;
                    self.watches.insert(member.host_pid, watch);
                    Ok(())
                });
                if let Err(error) = adopted {
                    // Nothing may run half restored.
                    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.init), nix::sys::signal::SIGKILL);
                    members
                        .iter_mut()
                        .flat_map(|member| &mut member.tasks)
                        .for_each(|task| task.deferred.push(libc::SIGKILL));
                    return Err(error.context(format!("restoring pid {} ({})", process.kin.pid, process.name)));
                }
            }
            Ok(())
        })?
    }
}

fn await_threads(report: &OwnedFd, count: usize) -> Result<()> {
    sockopt::set_socket_timeout(report, Timeout::Recv, Some(PATIENCE))?;
    let mut message = [0; 1024];
    for _ in 0..count {
        let received = rustix::io::retry_on_intr(|| rustix::net::recv(report, &mut message, RecvFlags::empty()));
        match received.context("waiting for restored processes")?.0 {
            1 => {}
            0 => bail!("the restored processes ended"),
            length if length == size_of::<Call>() => {
                let call: Call = bytemuck::pod_read_unaligned(&message[..length]);
                let error = std::io::Error::from_raw_os_error(-call.result as i32);
                bail!("a restored process's system call {} with {:x?} failed: {error}", call.number, call.arguments);
            }
            length => bail!("{}", String::from_utf8_lossy(&message[..length]).trim_end()),
        }
    }
    Ok(())
}

fn finish(
    member: &mut Member,
    living: &Living,
    table: &Table,
    loaded: &Loaded,
    index: usize,
    staging: u64,
) -> Result<Watch> {
    member.trouble.take().map_or(Ok(()), Err)?;
    ensure!(member.tasks.len() == living.threads.len(), "it has lost threads");
    let (blueprint, regions) = (loaded.blueprint(), &living.memory.regions);
    let mut watch = Watch::new(member.window(), files::borrow(member.window(), table.userfaultfd)?)?;
    let stack = regions.iter().rfind(|region| region.is_stack()).context("it has no stack")?;
    let site = Site::prepare(member.tasks[0].tracee, living.memory.vdso_end(&blueprint.image().kernel), stack.range())?;

    let arena = stage::arena_around(staging, blueprint);
    let mut batch = Batch::new(&site);
    let calls = [
        Call::new(libc::SYS_munmap, [arena.start, arena.end - arena.start]),
        Call::new(libc::SYS_close, [table.report as u64]),
        Call::new(libc::SYS_close, [table.userfaultfd as u64]),
        Call::prctl(libc::PR_SET_DUMPABLE, living.attributes.is_dumpable.into()),
    ];
    let tickets = calls.map(|call| batch.on_thread(0).call(call));
    for child in blueprint.image().processes.iter().filter(|child| child.kin.parent == member.pid) {
        let stop = child.living().and_then(|child| child.attributes.stop);
        stop.into_iter().for_each(|stop| stop.await_in_parent(child.kin.pid, &living.attributes, &mut batch));
    }
    batch.run(&mut member.tasks)?;
    tickets.into_iter().try_for_each(|ticket| batch.result(ticket).map(drop))?;

    let filled: Vec<_> = blueprint.placements[index].iter().map(|placement| placement.target.clone()).collect();
    watch.start_from(regions, loaded.pages[index].clone(), &filled)?;
    for task in &mut member.tasks {
        let tid: i32 = task.status.number("NSpid")?;
        living
            .threads
            .iter()
            .find(|thread| thread.tid == tid)
            .context("it has a strange thread")?
            .hand_over(task, site.code)?;
    }
    if living.attributes.stop.is_some() {
        // It can be let go early, as it stops before it runs any of its own code.
        member.tasks[0].deferred.push(libc::SIGSTOP);
        member.tasks.clear();
    }
    Ok(watch)
}
