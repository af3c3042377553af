//! TCP sockets: listening, connected, half-closed, reset, or waiting to be accepted.

use std::collections::BTreeMap;
use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::LogFailure;
use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::event::PollFlags;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::backlog::{self, Waiting};
use super::options::{self, Options};
use super::{Collector, Group, Made, binding};
use crate::restore::RestoreHost;
use crate::{obstacle, sys};

const ESTABLISHED: u8 = 1;
const SYN_SENT: u8 = 2;
const SYN_RECV: u8 = 3;
const FIN_WAIT1: u8 = 4;
const FIN_WAIT2: u8 = 5;
const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
pub const LISTEN: u8 = 10;
const CLOSING: u8 = 11;
pub const REPAIR_OFF_WITHOUT_A_PROBE: i32 = -1;
/// Offsets in `tcp_info`. The first two have these meanings for a listener.
const QUEUED: usize = 24;
const MOST_QUEUED: usize = 28;
const SEGMENTS_IN: usize = 140;
/// What a new socket's send buffer takes without being enlarged.
const SMALL_QUEUE: usize = 8 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tcp {
    local: SocketAddr,
    state: State,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum State {
    Idle,
    Listening {
        backlog: u32,
        waiting: Vec<Waiting>,
    },
    Connected(Connection),
    /// It has no connection, and a read finds the end of the stream.
    Ended,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Connection {
    remote: SocketAddr,
    peer: Peer,
    /// All that the peer has written and this end hasn't read, whichever buffer it was in.
    #[serde(with = "serde_bytes")]
    unread: Vec<u8>,
    stopped_reading: bool,
    stopped_writing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Peer {
    Held(usize),
    Unaccepted,
    Closed,
    Reset,
}

pub struct SocketInfo {
    state: u8,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    ready: PollFlags,
    /// For a listener: how many connections wait, and how many may.
    queue: (u32, u32),
    waiting: Vec<Waiting>,
}

/// An IPv4 address is the same whether or not an IPv6 socket spells it.
pub fn plain(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

impl SocketInfo {
    pub fn of(socket: &OwnedFd) -> Result<Self> {
        let info = sys::socket_option(socket, IPPROTO_TCP, libc::TCP_INFO)?;
        let field = |offset: usize| bytemuck::pod_read_unaligned::<u32>(&info[offset..offset + 4]);
        let (state, ready) = (info[0], super::readiness(socket)?);
        let local = SocketAddr::try_from(net::getsockname(socket)?)?;
        let has_ended = state == CLOSE && ready.contains(PollFlags::RDHUP);
        // Not one segment has come but the refusal.
        let was_refused = has_ended && ready.contains(PollFlags::ERR) && field(SEGMENTS_IN) <= 1;
        ensure!(
            !matches!(state, SYN_SENT | SYN_RECV) && !was_refused,
            obstacle::passing("was still opening a TCP connection")
        );
        ensure!(!ready.contains(PollFlags::PRI), obstacle::passing("held a socket with unread urgent data"));
        // An error that ends a connection closes it.
        let has_notices = state != CLOSE && ready.contains(PollFlags::ERR);
        ensure!(!has_notices, obstacle::passing("held a socket with an unread error queue"));
        // A connection that was refused leaves its peer's address, and takes back the socket's own.
        let had_connection = has_ended && !local.ip().is_unspecified();
        let remote = (had_connection || !matches!(state, LISTEN | CLOSE)).then(|| last_peer(socket, local)).flatten();
        binding::check_address(socket, local, remote)?;
        let is_stranded = state == CLOSE && remote.is_none() && rustix::io::ioctl_fionread(socket)? > 0;
        ensure!(!is_stranded, obstacle::passing("held unread bytes of a TCP connection whose address it had lost"));
        Ok(Self { state, local, remote, ready, queue: (field(QUEUED), field(MOST_QUEUED)), waiting: Vec::new() })
    }

    fn has_sent_all(&self) -> bool {
        matches!(self.state, FIN_WAIT1 | FIN_WAIT2 | CLOSING | LAST_ACK | CLOSE)
    }
}

fn last_peer(socket: &OwnedFd, local: SocketAddr) -> Option<SocketAddr> {
    let raw = sys::last_peer(socket, if local.is_ipv4() { 16 } else { 28 }).ok()?;
    let port = u16::from_be_bytes([raw[2], raw[3]]);
    Some(match local {
        SocketAddr::V4(_) => (*raw[4..].first_chunk::<4>()?, port).into(),
        SocketAddr::V6(_) => SocketAddrV6::new((*raw[8..].first_chunk::<16>()?).into(), port, 0, 0).into(),
    })
}

pub type SocketInfos = BTreeMap<usize, SocketInfo>;

fn held_peer(seen: &SocketInfos, ours: &SocketInfo) -> Option<usize> {
    let wanted = (plain(ours.remote?), Some(plain(ours.local)));
    seen.iter().find(|(_, other)| (plain(other.local), other.remote.map(plain)) == wanted).map(|(index, _)| *index)
}

/// Looks into the queue of a listener that has one. This must precede [`capture`] of any socket.
pub fn open_backlog(all: &Collector, seen: &mut SocketInfos, index: usize) -> Result<()> {
    if seen[&index].state == LISTEN && seen[&index].queue.0 > 0 {
        let waiting = backlog::capture(all, seen, index)?;
        seen.entry(index).and_modify(|listener| listener.waiting = waiting);
    }
    Ok(())
}

pub fn capture(all: &Collector, seen: &SocketInfos, index: usize) -> Result<Tcp> {
    let (ours, socket) = (&seen[&index], &all.held[index].fd);
    let state = match ours.remote {
        None if ours.state == LISTEN => State::Listening { backlog: ours.queue.1, waiting: ours.waiting.clone() },
        None if ours.ready.contains(PollFlags::RDHUP) => State::Ended,
        None => State::Idle,
        Some(remote) => {
            let peer = find_peer(all, seen, index)?;
            let unread = match peer {
                Peer::Held(peer) => unread_with_unsent(socket, &all.held[peer].fd, seen[&peer].has_sent_all())?,
                _ => peek(socket, rustix::io::ioctl_fionread(socket)? as usize)?,
            };
            let stopped_reading =
                ours.ready.contains(PollFlags::RDHUP) && matches!(ours.state, ESTABLISHED | FIN_WAIT1 | FIN_WAIT2);
            let stopped_writing = ours.has_sent_all() && peer != Peer::Reset;
            State::Connected(Connection { remote, peer, unread, stopped_reading, stopped_writing })
        }
    };
    Ok(Tcp { local: ours.local, state })
}

fn find_peer(all: &Collector, seen: &SocketInfos, index: usize) -> Result<Peer> {
    let (ours, socket) = (&seen[&index], &all.held[index].fd);
    if seen.values().flat_map(|listener| &listener.waiting).any(|waiting| waiting.client == Some(index)) {
        return Ok(Peer::Unaccepted);
    }
    let ends = |socket: &SocketInfo| (plain(socket.local), socket.remote.map(plain));
    let has_twin = seen.iter().any(|(other, its)| *other != index && ends(its) == ends(ours));
    ensure!(!has_twin, obstacle::passing("held two TCP connections between the same ports"));
    if ours.ready.contains(PollFlags::ERR) {
        return Ok(Peer::Reset);
    }
    if let Some(peer) = held_peer(seen, ours).filter(|peer| !seen[peer].ready.contains(PollFlags::ERR)) {
        return Ok(Peer::Held(peer));
    }
    let is_visited = ours.remote.is_some_and(|remote| all.around.forwarded.contains(&plain(remote)));
    let is_open = !matches!(ours.state, CLOSE_WAIT | CLOSING | LAST_ACK | CLOSE);
    if is_open && ours.remote.is_some_and(|remote| (all.around.is_exit)(plain(remote))) {
        return Ok(Peer::Reset);
    }
    if is_open && !is_visited {
        make_room(socket)?;
        bail!(obstacle::passing("was still receiving from a TCP socket that had been closed"));
    }
    Ok(Peer::Closed)
}

/// Nobody can look into a closed socket, so this lets what it still holds flow over to its peer.
fn make_room(socket: &OwnedFd) -> Result<()> {
    // The kernel grows a receive buffer to fit its low-water mark, and a read then announces the room.
    let usual = options::number(socket, SOL_SOCKET, libc::SO_RCVLOWAT)?;
    options::set_number(socket, SOL_SOCKET, libc::SO_RCVLOWAT, i32::MAX)?;
    options::set_number(socket, SOL_SOCKET, libc::SO_RCVLOWAT, usual)?;
    peek(socket, rustix::io::ioctl_fionread(socket)?.min(1) as usize).map(drop)
}

pub fn peek(socket: &OwnedFd, most: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; most];
    if most > 0 {
        let offset = options::number(socket, SOL_SOCKET, libc::SO_PEEK_OFF).unwrap_or(-1);
        ensure!(offset < 0, obstacle::held("a TCP socket with a peek offset"));
        let (count, _) = net::recv(socket, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
        bytes.truncate(count);
    }
    Ok(bytes)
}

/// Fails unless this thread can put a socket of its network namespace into repair mode.
pub fn check_repair() -> Result<()> {
    let socket = super::create(net::AddressFamily::INET, SocketType::STREAM)?;
    options::set_number(socket, IPPROTO_TCP, libc::TCP_REPAIR, 1).context("turning TCP_REPAIR on")
}

/// Looks into one of a socket's queues in repair mode, and gives the sequence number at its end.
fn in_repair<T>(socket: &OwnedFd, queue: i32, look: impl FnOnce() -> Result<T>) -> Result<(u32, T)> {
    // Repair mode overwrites this option.
    let reuses = sockopt::socket_reuseaddr(socket)?;
    options::set_number(socket, IPPROTO_TCP, libc::TCP_REPAIR, 1).context("turning TCP_REPAIR on")?;
    let seen = options::set_number(socket, IPPROTO_TCP, libc::TCP_REPAIR_QUEUE, queue)
        .and_then(|()| Ok((options::number(socket, IPPROTO_TCP, libc::TCP_QUEUE_SEQ)? as u32, look()?)));
    options::set_number(socket, IPPROTO_TCP, libc::TCP_REPAIR, REPAIR_OFF_WITHOUT_A_PROBE)?;
    sockopt::set_socket_reuseaddr(socket, reuses)?;
    seen
}

fn unread_with_unsent(socket: &OwnedFd, peer: &OwnedFd, peer_has_sent_all: bool) -> Result<Vec<u8>> {
    const RECEIVE_QUEUE: i32 = 1;
    const SEND_QUEUE: i32 = 2;
    let queued = sys::ioctl(peer, sys::UNSENT_BYTES, 0)? as usize;
    let received = || peek(socket, rustix::io::ioctl_fionread(socket)? as usize);
    if queued == 0 {
        return received();
    }
    // The peer's queue starts with a whole packet, part of which may be acknowledged already.
    let (written, sent) = in_repair(peer, SEND_QUEUE, || peek(peer, queued + (1 << 20)))?;
    let (arrived, ()) = in_repair(socket, RECEIVE_QUEUE, || Ok(()))?;
    let mut unread = received()?;
    let (arrived_since, ()) = in_repair(socket, RECEIVE_QUEUE, || Ok(()))?;
    let missing = (written.wrapping_sub(arrived) as usize).saturating_sub(peer_has_sent_all.into());
    ensure!(arrived == arrived_since && missing <= sent.len(), obstacle::passing("had TCP data on the move"));
    unread.extend(&sent[sent.len() - missing..]);
    Ok(unread)
}

pub fn bound(address: SocketAddr, options: Option<&Options>) -> Result<OwnedFd> {
    let socket = binding::create(address, SocketType::STREAM, options)?;
    options.map_or(Ok(()), |options| options.replay(&socket))?;
    binding::bind(&socket, address).map(|()| socket)
}

pub fn restore(group: &Group<Tcp>, made: &mut Made, outside: &mut impl RestoreHost) -> Result<()> {
    let connections = || {
        group.iter().filter_map(|(index, (tcp, options))| match &tcp.state {
            State::Connected(connection) => Some((*index, tcp.local, *options, connection)),
            _ => None,
        })
    };
    // A queue that grew over time has to fit at once.
    let longest =
        connections().map(|(.., connection)| connection.unread.len()).max().filter(|most| *most > SMALL_QUEUE);
    let room = longest.map(|bytes| format!("4096 {0} {0}", 2 * bytes + (1 << 20)));
    let usual = room.map(|room| outside.swap_setting("net/ipv4/tcp_wmem", &room)).transpose()?;

    for (index, local, options, connection) in connections() {
        let theirs = match connection.peer {
            Peer::Held(peer) if peer < index => continue,
            Peer::Held(peer) => Some((peer, group.get(&peer).context("a connection's peer is no TCP socket")?)),
            Peer::Unaccepted => continue,
            Peer::Closed | Peer::Reset => None,
        };
        let socket = bound(local, Some(options))?;
        let connect = || {
            net::connect(&socket, &connection.remote).with_context(|| format!("connecting to {}", connection.remote))
        };
        let peer = if connection.peer == Peer::Held(index) {
            connect()?;
            socket.try_clone()?
        } else {
            let listener =
                bound(theirs.map_or(connection.remote, |(_, (tcp, _))| tcp.local), theirs.map(|(_, each)| each.1))?;
            net::listen(&listener, 1)?;
            connect()?;
            net::accept_with(&listener, SocketFlags::CLOEXEC)?
        };
        send_all(&peer, &connection.unread)?;
        if let Some((place, (Tcp { state: State::Connected(reverse), .. }, options))) = theirs
            && place != index
        {
            options.replay(&peer)?;
            send_all(&socket, &reverse.unread)?;
            reverse.shut(&peer)?;
            made.sockets.insert(place, peer);
        } else if connection.peer == Peer::Reset {
            sockopt::set_socket_linger(&peer, Some(Duration::ZERO))?;
        }
        connection.shut(&socket)?;
        made.sockets.insert(index, socket);
    }
    usual.map(|usual| outside.swap_setting("net/ipv4/tcp_wmem", &usual)).transpose()?;

    for (index, (tcp, options)) in group.iter().filter(|(_, (tcp, _))| !matches!(tcp.state, State::Connected(_))) {
        let socket = bound(tcp.local, Some(options))?;
        if matches!(tcp.state, State::Ended) {
            // This fails, and takes effect all the same.
            net::shutdown(&socket, Shutdown::Read).or_debug("shut an idle socket down");
        }
        made.sockets.insert(*index, socket);
    }
    for (index, local, options, _) in connections().filter(|(.., connection)| connection.peer == Peer::Unaccepted) {
        made.sockets.insert(index, bound(local, Some(options))?);
    }
    listen(group, made)
}

/// Has each listener listen again, and queues the connections that wait for it.
fn listen(group: &Group<Tcp>, made: &Made) -> Result<()> {
    let mut listeners = Vec::from_iter(group.iter().filter_map(|(index, (tcp, options))| match &tcp.state {
        State::Listening { backlog, waiting } => Some((&made.sockets[index], tcp.local, *options, *backlog, waiting)),
        _ => None,
    }));
    listeners.sort_by_key(|(_, local, ..)| binding::order_of_joining(*local));
    let mut per_port = BTreeMap::<u16, usize>::new();
    listeners.iter().for_each(|(_, local, ..)| *per_port.entry(local.port()).or_default() += 1);
    // They may have turned this off since they came to share a port.
    for (socket, ..) in listeners.iter().filter(|(_, local, ..)| per_port[&local.port()] > 1) {
        sockopt::set_socket_reuseport(socket, true)?;
    }

    for (socket, local, options, backlog, waiting) in listeners {
        let listen =
            |backlog: u32| net::listen(socket, backlog as i32).with_context(|| format!("listening on {local}"));
        listen(backlog.max(waiting.len() as u32))?;
        if !waiting.is_empty() {
            options.restore_for_arrivals(socket)?;
            let enqueue =
                |waiting: &Waiting| waiting.enqueue(waiting.client.and_then(|client| made.sockets.get(&client)));
            binding::while_chosen(socket, || waiting.iter().try_for_each(enqueue))?;
            listen(backlog)?;
        }
    }
    Ok(())
}

pub fn send_all(socket: &OwnedFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[net::send(socket, bytes, SendFlags::DONTWAIT).context("refilling a connection")?..];
    }
    Ok(())
}

impl Tcp {
    /// Whether a restore leaves some of its bytes unsent. The kernel tries those less often the longer they wait.
    pub fn is_congested(&self) -> bool {
        matches!(&self.state, State::Connected(connection) if connection.unread.len() > SMALL_QUEUE)
    }
}

impl Connection {
    fn shut(&self, socket: &OwnedFd) -> Result<()> {
        for (is_shut, direction) in [(self.stopped_reading, Shutdown::Read), (self.stopped_writing, Shutdown::Write)] {
            if is_shut {
                net::shutdown(socket, direction)?;
            }
        }
        Ok(())
    }
}
