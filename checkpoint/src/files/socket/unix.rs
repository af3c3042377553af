//! Unix sockets, with their unread messages and the descriptors in those.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::{OsText, codec};
use rustix::event::PollFlags;
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, Shutdown, SocketAddrUnix, SocketFlags,
    SocketType,
};
use serde::{Deserialize, Serialize};

use super::diagnostics::UnixReport;
use super::names::Name;
use super::peers::{Peer, Peers, Request};
use super::{Collector, Group, Made, options, queue};
use crate::files::{named, path_to};
use crate::restore::RestoreHost;
use crate::{obstacle, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unix {
    kind: i32,
    name: Option<Name>,
    role: Role,
    unread: Vec<Message>,
    /// The kernel's bits: 1 for reading, 2 for writing.
    shutdown: u8,
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    peer: Option<Peer>,
    /// While it waits to be accepted: who the socket that `accept` gives will say is at this end.
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    client: Option<Peer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Role {
    Idle,
    Listening {
        backlog: u32,
        waiting: Vec<usize>,
    },
    Unaccepted,
    Connected(usize),
    /// `is_reset` if the peer closed without reading all that it was sent.
    PeerClosed {
        is_reset: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Message {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    sender: Option<Vec<u8>>,
    files: Vec<usize>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    credentials: Option<Peer>,
}

pub struct SocketInfo {
    inode: u32,
    report: UnixReport,
    unix: Unix,
}

fn spelling(address: &SocketAddrUnix) -> Option<Vec<u8>> {
    address.abstract_name().or(address.path_bytes()).filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}

impl SocketInfo {
    pub fn of(all: &mut Collector, index: usize, kind: i32) -> Result<Self> {
        let held = &all.held[index];
        let (socket, inode) = (held.fd.as_fd(), held.stat.st_ino as u32);
        let report = all.namespaces.sockets.unix(inode)?;
        let address = SocketAddrUnix::try_from(net::getsockname(socket)?)?;
        let name = match spelling(&address) {
            None => None,
            Some(name) if address.abstract_name().is_some() => Some(Name::Abstract(name)),
            Some(given) => {
                let file = sys::bound_file(socket)?;
                let (path, inode) = (std::fs::read_link(path_to(&file))?, rustix::fs::fstat(&file)?.st_ino);
                let file = named::current_path(all.namespaces.root.as_fd(), &path.into(), inode);
                Some(Name::Path { given: OsText::from_bytes(given), file })
            }
        };
        let peer = if report.is_listening { None } else { Peer::of_socket(all, socket)? };
        let peeked = if report.is_listening {
            Vec::new()
        } else {
            queue::peek_all(socket, kind == libc::SOCK_STREAM, &all.namespaces.empty_messages)?
        };
        let mut unread = Vec::new();
        for message in peeked {
            let sender = message.sender.and_then(|sender| spelling(&sender.try_into().ok()?));
            let files = message.files.into_iter().map(|file| all.add_open(file, None)).collect::<Result<_>>()?;
            let credentials =
                message.credentials.map(|[pid, uid, gid]| Peer::seen_from_outside(all, pid as i32, uid, gid));
            unread.push(Message { bytes: message.bytes, sender, files, credentials });
        }
        let unix = Unix { kind, name, role: Role::Idle, unread, shutdown: report.shutdown, peer, client: None };
        Ok(Self { inode, unix, report })
    }
}

pub fn capture(all: &Collector, seen: &BTreeMap<usize, SocketInfo>, index: usize) -> Result<Unix> {
    let (ours, socket) = (&seen[&index], &all.held[index].fd);
    let place_of = |inode| seen.iter().find(|(_, other)| other.inode == inode).map(|(index, _)| *index);
    let role = match ours.report.peer {
        None if ours.report.is_listening => {
            let waiting = ours.report.waiting.iter().map(|inode| place_of(*inode)).collect::<Option<Vec<_>>>();
            let waiting =
                waiting.ok_or_else(|| obstacle::passing("had yet to accept a Unix connection that was closed"))?;
            // Nothing can look into such a connection, nor put it back.
            for client in &waiting {
                let reason = "had yet to accept a Unix connection on which data was sent";
                ensure!(sys::ioctl(&all.held[*client].fd, sys::UNSENT_BYTES, 0)? == 0, obstacle::passing(reason));
            }
            Role::Listening { backlog: ours.report.backlog, waiting }
        }
        None => Role::Idle,
        Some(0) if seen.values().any(|listener| listener.report.waiting.contains(&ours.inode)) => Role::Unaccepted,
        Some(0) => Role::PeerClosed { is_reset: super::readiness(socket)?.contains(PollFlags::ERR) },
        Some(peer) => {
            Role::Connected(place_of(peer).ok_or_else(|| obstacle::held("a connection to outside the sandbox"))?)
        }
    };
    let client = matches!(role, Role::Unaccepted).then(|| Peer::of_holder(all, index)).transpose()?;
    Ok(Unix { role, client, ..ours.unix.clone() })
}

impl Unix {
    pub fn backlog(&self) -> Option<u32> {
        if let Role::Listening { backlog, .. } = self.role { Some(backlog) } else { None }
    }

    pub fn is_abstract(&self) -> bool {
        matches!(self.name, Some(Name::Abstract(_)))
    }

    pub fn peer_pids(&self) -> impl Iterator<Item = i32> {
        let senders = self.unread.iter().map(|message| message.credentials);
        [self.peer, self.client].into_iter().chain(senders).filter_map(|peer| peer?.pid)
    }

    pub fn in_flight(&self) -> impl Iterator<Item = usize> {
        self.unread.iter().flat_map(|message| &message.files).copied()
    }

    fn is_datagram(&self) -> bool {
        self.kind == libc::SOCK_DGRAM
    }

    fn socket_type(&self) -> SocketType {
        SocketType::from_raw(self.kind as u32)
    }

    fn create(&self) -> Result<OwnedFd> {
        super::create(AddressFamily::UNIX, self.socket_type())
    }

    fn pair(&self, peers: &Peers) -> Result<(OwnedFd, OwnedFd)> {
        let (ours, theirs) = (self.create()?, self.create()?);
        peers.ask(self.peer, Request::Pair { kind: self.kind as u32, ends: [ours.as_raw_fd(), theirs.as_raw_fd()] })?;
        Ok((ours, theirs))
    }

    /// A new socket under this one's name.
    fn bound(&self, outside: &impl RestoreHost) -> Result<OwnedFd> {
        let socket = self.create()?;
        self.name.iter().try_for_each(|name| name.bind(&socket, outside)).map(|()| socket)
    }

    /// The same for one end of a connection, to which the name's file needn't lead.
    fn named_alike(&self, outside: &impl RestoreHost) -> Result<OwnedFd> {
        let socket = self.create()?;
        self.name.iter().try_for_each(|name| name.bind_unreachable(&socket, outside)).map(|()| socket)
    }
}

/// An accepted socket bears its listener's name, and only `accept` can give it that.
fn listener_of(group: &Group<Unix>, unix: &Unix) -> Option<(usize, u32)> {
    let mut namesakes = group.iter().filter(|(_, (other, _))| other.name == unix.name);
    namesakes.find_map(|(index, (other, _))| Some((*index, other.backlog()?)))
}

pub fn has_former_name(group: &Group<Unix>) -> bool {
    group.values().any(|(unix, _)| match (&unix.name, &unix.role) {
        (Some(Name::Path { file: None, .. }), _) => true,
        (Some(Name::Path { .. }), Role::Connected(_) | Role::PeerClosed { .. }) => listener_of(group, unix).is_none(),
        _ => false,
    })
}

/// Calls `reach` with an address that leads to `socket`, however long its path is.
pub fn at_address_of<T>(socket: impl AsFd, reach: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<T>) -> Result<T> {
    Ok(match sys::bound_file(&socket) {
        Ok(file) => reach(&SocketAddrUnix::new(path_to(&file))?)?,
        Err(_) => reach(&net::getsockname(socket)?.try_into()?)?,
    })
}

/// Queues a connection at a listener, of which the two ends will name `server` and `client` as their peers.
fn enqueue(
    from: &OwnedFd,
    (listener, backlog): (&OwnedFd, u32),
    [server, client]: [Option<Peer>; 2],
    peers: &Peers,
) -> Result<()> {
    peers.ask(server, Request::Listen { socket: listener.as_raw_fd(), backlog: backlog as i32 })?;
    peers.ask(client, Request::Connect { from: from.as_raw_fd(), to: listener.as_raw_fd() })
}

pub fn restore(group: &Group<Unix>, peers: &Peers, made: &mut Made, outside: &impl RestoreHost) -> Result<()> {
    let unix_at = |index: &usize| group.get(index).map(|(unix, _)| *unix).context("a peer is no Unix socket");
    let is_mutual = |index: usize, peer: &Unix| matches!(peer.role, Role::Connected(back) if back == index);
    for (index, (unix, _)) in group {
        let stands_alone = match &unix.role {
            Role::Idle | Role::Listening { .. } | Role::Unaccepted => true,
            Role::Connected(peer) => {
                let peer = unix_at(peer)?;
                unix.is_datagram() && !(is_mutual(*index, peer) && (unix.name.is_none() || peer.name.is_none()))
            }
            Role::PeerClosed { .. } => false,
        };
        if stands_alone {
            let socket = unix.bound(outside)?;
            unix.backlog().map_or(Ok(()), |backlog| net::listen(&socket, backlog as i32))?;
            made.sockets.insert(*index, socket);
        }
    }
    let listener_of = |unix| listener_of(group, unix);
    for (index, (unix, _)) in group {
        let peer = match &unix.role {
            Role::Connected(peer) if !made.sockets.contains_key(index) => Some((*peer, unix_at(peer)?)),
            Role::PeerClosed { .. } => None,
            _ => continue,
        };
        let accept = |listener: &OwnedFd, backlog, client: OwnedFd| {
            enqueue(&client, (listener, backlog), [peer.and_then(|(_, peer)| peer.peer), unix.peer], peers)?;
            anyhow::Ok((net::accept_with(listener, SocketFlags::CLOEXEC)?, client))
        };
        let (ours, theirs) = match (listener_of(unix), peer) {
            (None, Some((_, peer))) if listener_of(peer).is_some() => continue,
            (Some((listener, backlog)), _) => accept(
                &made.sockets[&listener],
                backlog,
                peer.map_or_else(|| unix.create(), |(_, peer)| peer.bound(outside))?,
            )?,
            (None, Some((_, peer))) if unix.name.is_none() && peer.name.is_some() => continue,
            // Their listener is gone, and the two ends of a pair would have no name, and name the same process.
            (None, _)
                if !unix.is_datagram() && (unix.name.is_some() || peer.is_some_and(|(_, it)| it.peer != unix.peer)) =>
            {
                let listener = unix.named_alike(outside)?;
                if spelling(&net::getsockname(&listener)?.try_into()?).is_none() {
                    net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
                }
                accept(&listener, 1, peer.map_or_else(|| unix.create(), |(_, peer)| peer.named_alike(outside))?)?
            }
            (None, _) => {
                let (ours, theirs) = unix.pair(peers)?;
                unix.name.iter().try_for_each(|name| name.bind(&ours, outside))?;
                (ours, theirs)
            }
        };
        made.sockets.insert(*index, ours);
        match peer {
            Some((place, _)) => made.sockets.insert(place, theirs),
            None => made.former_peers.insert(*index, theirs),
        };
    }
    for (index, (unix, _)) in group {
        let connect = |from: &usize, to: &usize| {
            at_address_of(&made.sockets[to], |address| net::connect(&made.sockets[from], address))
        };
        match &unix.role {
            Role::Listening { waiting, backlog } => waiting.iter().try_for_each(|place| {
                let Unix { peer, client, .. } = unix_at(place)?;
                enqueue(&made.sockets[place], (&made.sockets[index], *backlog), [*peer, *client], peers)
            })?,
            Role::Connected(peer) if net::getpeername(&made.sockets[index]).is_err() => connect(index, peer)?,
            _ => {}
        }
    }
    Ok(())
}

pub fn refill(group: &Group<Unix>, former_peers: BTreeMap<usize, OwnedFd>, open: &[OwnedFd]) -> Result<()> {
    for (index, (unix, _)) in group {
        for message in &unix.unread {
            let is_sender = |other: &Unix| match &other.name {
                Some(Name::Abstract(name)) => message.sender.as_ref() == Some(name),
                Some(Name::Path { given, .. }) => message.sender.as_deref() == Some(given.bytes()),
                None => false,
            };
            match &unix.role {
                Role::Connected(peer) => send(&open[*peer], None, message, open)?,
                Role::PeerClosed { .. } => send(&former_peers[index], None, message, open)?,
                _ => match group.iter().find(|(_, (other, _))| other.is_datagram() && is_sender(other)) {
                    Some((sender, _)) => send(&open[*sender], Some(&open[*index]), message, open)?,
                    None => send(&unix.create()?, Some(&open[*index]), message, open)?,
                },
            }
        }
        if let Role::PeerClosed { is_reset: true } = unix.role {
            net::send(&open[*index], &[0], SendFlags::DONTWAIT)?;
        }
    }
    for (index, (unix, _)) in group.iter().filter(|(_, (unix, _))| unix.shutdown != 0) {
        net::shutdown(
            &open[*index],
            [Shutdown::Read, Shutdown::Write, Shutdown::Both][usize::from(unix.shutdown & 3) - 1],
        )?;
    }
    Ok(())
}

fn send(from: &OwnedFd, to: Option<&OwnedFd>, message: &Message, open: &[OwnedFd]) -> Result<()> {
    options::enlarge(from)?;
    let files: Vec<_> = message.files.iter().map(|index| open[*index].as_fd()).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(queue::MAX_FILES), ScmCredentials(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&files)) {
        bail!("a message carries too many descriptors");
    }
    if let Some(sender) = message.credentials {
        control.push(SendAncillaryMessage::ScmCredentials(sender.credentials()));
    }
    let (bytes, flags) = ([IoSlice::new(&message.bytes)], SendFlags::DONTWAIT);
    let sent = match to {
        Some(to) => at_address_of(to, |address| net::sendmsg_addr(from, address, &bytes, &mut control, flags))?,
        None => net::sendmsg(from, &bytes, &mut control, flags)?,
    };
    ensure!(sent == message.bytes.len(), "a socket's buffer is too small for what was unread");
    Ok(())
}
