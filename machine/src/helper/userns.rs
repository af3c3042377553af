//! Makes namespaces for the sandboxes that share a map of ids.

use std::os::fd::AsFd;

use anyhow::Result;
use coppice_sandbox::UserNamespace;

use super::{Channel, describe};

pub const ARGUMENT: &str = "userns";

pub fn serve() -> Result<()> {
    let channel = Channel::from(rustix::stdio::stdin().try_clone_to_owned()?);
    rustix::thread::set_name(c"coppice-users")?;
    let Some((ids, _)) = channel.receive()? else { return Ok(()) };
    let userns = UserNamespace::settle(ids);
    let users = Vec::from_iter(userns.iter().map(|userns| userns.users.as_fd()));
    channel.send(&userns.as_ref().map(drop).map_err(describe), &users)?;

    let userns = userns?;
    while channel.receive::<()>()?.is_some() {
        let made = userns.namespaces();
        channel.send(
            &made.as_ref().map(drop).map_err(describe),
            &Vec::from_iter(made.iter().flatten().map(AsFd::as_fd)),
        )?;
    }
    Ok(())
}
