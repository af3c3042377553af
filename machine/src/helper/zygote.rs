//! Keeps one image's memory. It forks an init for each sandbox that is to start from that, and a copy of itself for
//! each image that has much of it in common.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use coppice_checkpoint::{Blueprint, Forked, Staged};

use super::children::Children;
use super::{Channel, Spawn, describe, startup};

pub fn serve() -> Result<()> {
    let mut channel = Channel::from(rustix::stdio::stdin().try_clone_to_owned()?);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::thread::set_name(c"coppice-zygote")?;
    let (children, mut staged) = (Children::watch()?, None);
    loop {
        let Some(((blueprint, pass), _)) = channel.receive::<(Option<Blueprint>, u64)>()? else { return Ok(()) };

        let ceiling = coppice_sandbox::capability_ceiling();
        let made = blueprint.map(|blueprint| Staged::new(blueprint, staged.take(), ceiling, pass)).transpose();
        channel.send(&made.as_ref().map(|made| made.as_ref().map_or(0, Staged::staging)).map_err(describe), &[])?;
        staged = made?;

        // The first request comes once the daemon has written the pages.
        children.reap_until_readable(&channel)?;
        staged.iter_mut().for_each(Staged::settle);
        channel = loop {
            children.reap_until_readable(&channel)?;
            // Without a `Spawn`, the request is for a copy.
            let Some((spawn, mut files)) = channel.receive::<Option<Spawn>>()? else { return Ok(()) };
            let fork = if spawn.is_some() { coppice_checkpoint::fork_init } else { coppice_checkpoint::fork_sibling };
            match (fork(), spawn) {
                (Ok(Forked::Child), None) => break files.pop().context("a zygote needs a channel")?.into(),
                (Ok(Forked::Child), Some(spawn)) => {
                    rustix::stdio::dup2_stderr(&null)?;
                    drop((channel, children, null));
                    startup::run(spawn, files, staged)
                }
                (Ok(Forked::Parent { pid, pidfd }), _) => channel.send(&Ok::<_, String>(pid), &[pidfd.as_fd()])?,
                (Err(error), _) => channel.send(&Err::<i32, _>(format!("making a process: {error}")), &[])?,
            }
        };
    }
}
