//! Forwards ports of the host's to branches.

use anyhow::{Result, bail};
use coppice_machine::Caller;
use coppice_runtime::Error;
use coppice_runtime::api::{ClosePort, ForwardPort, ListPorts, Port};

use crate::daemon::Daemon;
use crate::history::revisions::one_branch_or_all;

pub fn forward_port(daemon: &Daemon, request: ForwardPort, caller: &dyn Caller) -> Result<Port> {
    let ForwardPort { branch, port, host_port } = request;
    if port == 0 {
        bail!(Error::invalid("a port is a number from 1 to 65535"));
    }
    daemon.branches.awake(&branch, caller)?.forward_port(port, host_port)
}

pub fn close_port(daemon: &Daemon, ClosePort { branch, port }: ClosePort, _: &dyn Caller) -> Result<Vec<Port>> {
    let closed = daemon.branches.existing(&branch)?.close_port(port);
    if closed.is_empty() {
        bail!(Error::not_found(format!("port {port} of {branch} isn't forwarded")));
    }
    Ok(closed)
}

pub fn list_ports(daemon: &Daemon, request: ListPorts, _: &dyn Caller) -> Result<Vec<Port>> {
    let heads = one_branch_or_all(&daemon.store, request.branch.as_deref())?;
    Ok(heads.iter().flat_map(|head| daemon.branches.get(&head.name).ports()).collect())
}
