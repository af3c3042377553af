//! Forwards ports of the host's to branches.

use std::fs::File;
use std::io;
use std::net::{Shutdown, TcpStream};

use anyhow::{Result, bail};
use coppice_machine::Caller;
use coppice_runtime::Error;
use coppice_runtime::api::{ClosePort, Connect, ForwardPort, ListPorts, Port, Update};
use coppice_trace::LogFailure;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;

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

pub fn connect(daemon: &Daemon, Connect { branch, port }: Connect, caller: &dyn Caller) -> Result<()> {
    let (forwarder, _running) = daemon
        .branches
        .beside(&branch, caller, |beside| Ok((beside.machine.port_forwarder.clone(), beside.branch.keep_running())))?;
    let talk = |server: &TcpStream| -> Result<()> {
        let (mut input, mut to_server) = (File::from(caller.open_input()?), server.try_clone()?);
        std::thread::Builder::new()
            .spawn(move || io::copy(&mut input, &mut to_server).and(to_server.shutdown(Shutdown::Write)))?;
        let mut buffer = vec![0; 64 << 10];
        loop {
            caller.hung_up().wait(&[PollFd::new(server, PollFlags::IN)], None)?;
            caller.await_room();
            match rustix::net::recv(server, &mut buffer[..], RecvFlags::DONTWAIT) {
                _ if caller.hung_up().is_set() => return Ok(()),
                Ok((0, _)) => return Ok(()),
                Err(Errno::AGAIN | Errno::INTR) => {}
                received => caller.tell(Update::Stdout { data: buffer[..received?.0].to_vec() }),
            }
        }
    };
    // A thread of its own, since it enters the sandbox's network.
    std::thread::scope(|scope| {
        let connected = std::thread::Builder::new().spawn_scoped(scope, || {
            let mut talked = Ok(());
            let connected = forwarder.with_connection(port, |server| {
                talked = talk(server);
                server.shutdown(Shutdown::Both).or_debug("close a connection");
            });
            let refused =
                |cause| Error::conflict(format!("cannot reach port {port}: {cause}")).with_errno(libc::ECONNREFUSED);
            connected.map_err(refused)?;
            talked
        })?;
        connected.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
