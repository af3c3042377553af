//! Keeps one image's memory, and forks an init for each sandbox that is to start from it.

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::Result;
use coppice_checkpoint::{Blueprint, Forked, Staged};

use super::{Channel, Spawn, birth, init};

pub fn serve() -> Result<()> {
    let channel = Channel::from(rustix::stdio::stdin().try_clone_to_owned()?);
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::thread::set_name(c"coppice-holder")?;
    let Some(((blueprint, pass), _)) = channel.receive::<(Option<Blueprint>, u64)>()? else { return Ok(()) };
    let staged =
        blueprint.map(|blueprint| Staged::new(blueprint, coppice_sandbox::capability_ceiling(), pass)).transpose();
    channel.send(&staged.as_ref().map(|staged| staged.as_ref().map_or(0, Staged::staging)).map_err(describe), &[])?;
    let staged = staged?;

    let children = init::Children::watch()?;
    // The first request comes once the daemon has written the pages.
    children.reap_until_readable(&channel, |_, _| Ok(()))?;
    staged.iter().for_each(Staged::settle);
    loop {
        children.reap_until_readable(&channel, |_, _| Ok(()))?;
        let Some((spawn, files)) = channel.receive::<Spawn>()? else { return Ok(()) };
        match coppice_checkpoint::fork_init() {
            Ok(Forked::Init) => {
                rustix::stdio::dup2_stderr(&null)?;
                drop((channel, children, null));
                birth::run(spawn, files, staged)
            }
            Ok(Forked::Parent { pid, pidfd }) => channel.send(&Ok::<_, String>(pid), &[pidfd.as_fd()])?,
            Err(error) => channel.send(&Err::<i32, _>(format!("making a pid namespace: {error}")), &[])?,
        }
    }
}

pub fn describe(error: &anyhow::Error) -> String {
    format!("{error:#}")
}
