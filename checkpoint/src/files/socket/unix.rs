//! Unix sockets, with their unread messages and the descriptors in those.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use coppice_trace::codec;
use coppice_trace::disk::path_to;
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::diagnostics::UnixReport;
use super::messages::Message;
use super::names::Name;
use super::peers::{Peer, Peers, Request, Witness};
use super::{Collector, Group, Made, queue};
use crate::files::named;
use crate::restore::RestoreHost;
use crate::{obstacle, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unix {
    kind: i32,
    pub(super) name: Option<Name>,
    pub(super) role: Role,
    pub(super) unread: Vec<Message>,
    /// The kernel's bits: 1 for reading, 2 for writing.
    pub(super) shutdown: u8,
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    peer: Option<Peer>,
    /// While it waits to be accepted: who the socket that `accept` gives will say is at this end.
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    client: Option<Peer>,
    /// The name of a peer that has closed, which `getpeername` still gives.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    former_name: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Role {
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

pub struct SocketInfo {
    inode: u32,
    report: UnixReport,
    unix: Unix,
}

impl SocketInfo {
    pub fn of(all: &mut Collector, index: usize, kind: i32) -> Result<Self> {
        let held = &all.held[index];
        let (socket, inode) = (held.fd.as_fd(), held.stat.st_ino as u32);
        let report = all.namespaces.sockets.unix(inode)?;
        let address = SocketAddrUnix::try_from(net::getsockname(socket)?)?;
        let name = match Name::of(&address) {
            name @ (None | Some(Name::Abstract(_))) => name,
            Some(Name::Path { given, .. }) => {
                let file = sys::bound_file(socket)?;
                let (path, inode) = (std::fs::read_link(path_to(&file))?, rustix::fs::fstat(&file)?.st_ino);
                let file = named::current_path(all.namespaces.root.as_fd(), &path.into(), inode);
                Some(Name::Path { given, file })
            }
        };
        let peer = if report.is_listening { None } else { Peer::of_socket(all, socket)? };
        let peeked = if report.is_listening {
            Vec::new()
        } else {
            queue::peek_all(socket, kind == libc::SOCK_STREAM, &all.namespaces.empty_messages)?
        };
        let (mut unread, mut offset) = (Vec::new(), 0);
        for message in peeked {
            let sender_name = message.sender.and_then(|sender| Name::of(&sender.try_into().ok()?));
            let sender = sender_name.as_ref().map(|name| name.spelling().to_vec());
            // A peek at an offset has shown an empty message already, and won't again.
            let witness = (!message.bytes.is_empty()).then_some(Witness::Message(offset));
            let sent_by = |ids| Peer::seen_from_outside(all, ids, all.held[index].fd.as_fd(), witness);
            let credentials = message.credentials.map(sent_by).transpose()?;
            let files = message.files.into_iter().map(|file| all.add_open(file, None)).collect::<Result<_>>()?;
            offset += message.bytes.len() as i32;
            unread.push(Message { bytes: message.bytes, sender, files, credentials, sender_name });
        }
        let unix = Unix {
            kind,
            name,
            role: Role::Idle,
            unread,
            shutdown: report.shutdown,
            peer,
            client: None,
            former_name: None,
        };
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
    let former_name = match role {
        Role::PeerClosed { .. } => net::getpeername(socket)?.and_then(|name| Name::of(&name.try_into().ok()?)),
        _ => None,
    };
    let unix = Unix { role, client, former_name, ..ours.unix.clone() };
    let peer = if let Role::Connected(peer) = unix.role { Some(&seen[&peer]) } else { None };
    let is_possible = match peer {
        _ if unix.is_datagram() => unix.can_get_its_datagrams(ours, peer),
        // A shutdown reaches the peer, unless it came before the connection.
        Some(peer) => peer.unix.shutdown == (unix.shutdown >> 1 | unix.shutdown << 1) & 3,
        None => true,
    };
    ensure!(is_possible, obstacle::passing("held a Unix socket whose peer had changed"));
    ensure!(
        !unix.needs_a_name_in_use(seen),
        obstacle::passing("held a Unix socket whose abstract name another had taken")
    );
    Ok(unix)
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

    /// A restore reaches a datagram socket by its name, or as the other end of a pair.
    fn can_get_its_datagrams(&self, ours: &SocketInfo, peer: Option<&SocketInfo>) -> bool {
        match (peer, &self.role) {
            (Some(peer), _)
                if peer.report.peer == Some(ours.inode) && (self.name.is_none() || peer.unix.name.is_none()) =>
            {
                self.unread.iter().all(|message| message.is_from(&peer.unix))
            }
            (_, Role::PeerClosed { .. }) => {
                self.unread.iter().all(|message| message.is_from_name(self.former_name.as_ref()))
            }
            _ => {
                (self.name.is_some() || self.unread.is_empty())
                    && peer.is_none_or(|peer| peer.unix.name.is_some() && peer.report.peer != Some(0))
            }
        }
    }

    /// Whether making its connection again takes an abstract name that a socket which isn't listening has now.
    fn needs_a_name_in_use(&self, seen: &BTreeMap<usize, SocketInfo>) -> bool {
        let namesakes = |name| {
            seen.values().filter(move |other| other.unix.kind == self.kind && other.unix.name.as_ref() == Some(name))
        };
        let lacks_listener = |name: &&Name| {
            matches!(name, Name::Abstract(_))
                && seen.values().all(|it| !it.report.is_listening || it.unix.name.as_ref() != Some(name))
        };
        let is_connected = !self.is_datagram() && matches!(self.role, Role::Connected(_) | Role::PeerClosed { .. });
        let is_unconnected = |other: &SocketInfo| other.report.peer.is_none();
        self.former_name.as_ref().filter(lacks_listener).is_some_and(|name| namesakes(name).next().is_some())
            || is_connected
                && self.name.as_ref().filter(lacks_listener).is_some_and(|name| namesakes(name).any(is_unconnected))
    }

    pub(super) fn is_datagram(&self) -> bool {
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

    /// A new socket of the same kind that has this name, whose file needn't lead to it.
    pub(super) fn named(&self, name: Option<&Name>, outside: &impl RestoreHost) -> Result<OwnedFd> {
        let socket = self.create()?;
        name.iter().try_for_each(|name| name.bind_unreachable(&socket, outside)).map(|()| socket)
    }

    /// The same, made fit to listen.
    fn named_listener(&self, name: Option<&Name>, outside: &impl RestoreHost) -> Result<OwnedFd> {
        let listener = self.named(name, outside)?;
        if Name::of(&net::getsockname(&listener)?.try_into()?).is_none() {
            net::bind(&listener, &SocketAddrUnix::new_unnamed())?;
        }
        Ok(listener)
    }
}

/// The place and backlog of the listener that has this socket's name.
/// An accepted socket bears its listener's name, and only `accept` can give it that.
fn listener_of(group: &Group<Unix>, unix: &Unix) -> Option<(usize, u32)> {
    let mut namesakes = group.iter().filter(|(_, (other, _))| other.name == unix.name && other.kind == unix.kind);
    namesakes.find_map(|(index, (other, _))| Some((*index, other.backlog()?)))
}

pub fn has_former_name(group: &Group<Unix>) -> bool {
    let is_path = |name: &Option<Name>| matches!(name, Some(Name::Path { .. }));
    let is_from_nobody = |message: &Message| is_path(&message.sender_name) && message.living_sender(group).is_none();
    group.values().any(|(unix, _)| match (&unix.name, &unix.role) {
        _ if is_path(&unix.former_name) || unix.is_datagram() && unix.unread.iter().any(is_from_nobody) => true,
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
            (Some((listener, backlog)), _) => {
                let former = || unix.named(unix.former_name.as_ref(), outside);
                accept(&made.sockets[&listener], backlog, peer.map_or_else(former, |(_, peer)| peer.bound(outside))?)?
            }
            (None, Some((_, peer))) if unix.name.is_none() && peer.name.is_some() => continue,
            // A client whose server has closed the connection.
            (None, None) if !unix.is_datagram() && unix.former_name.is_some() => {
                let has_its_name = |other: &Unix| other.is_abstract() && other.name == unix.former_name;
                let living = group
                    .iter()
                    .find_map(|(index, (other, _))| Some((index, other.backlog().filter(|_| has_its_name(other))?)));
                let (listener, backlog) = match living {
                    Some((index, backlog)) => (made.sockets[index].try_clone()?, backlog),
                    None => (unix.named_listener(unix.former_name.as_ref(), outside)?, 1),
                };
                let ours = unix.named(unix.name.as_ref(), outside)?;
                enqueue(&ours, (&listener, backlog), [unix.peer, None], peers)?;
                (ours, net::accept_with(listener, SocketFlags::CLOEXEC)?)
            }
            // Their listener is gone, and the two ends of a pair would have no name, and name the same process.
            (None, _)
                if !unix.is_datagram() && (unix.name.is_some() || peer.is_some_and(|(_, it)| it.peer != unix.peer)) =>
            {
                let client = unix.named(peer.and_then(|(_, peer)| peer.name.as_ref()), outside)?;
                accept(&unix.named_listener(unix.name.as_ref(), outside)?, 1, client)?
            }
            (None, _) => {
                let (ours, theirs) = unix.pair(peers)?;
                unix.name.iter().try_for_each(|name| name.bind(&ours, outside))?;
                unix.former_name.iter().try_for_each(|name| name.bind_unreachable(&theirs, outside))?;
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
        let Role::Listening { waiting, backlog } = &unix.role else { continue };
        for place in waiting {
            let Unix { peer, client, .. } = unix_at(place)?;
            enqueue(&made.sockets[place], (&made.sockets[index], *backlog), [*peer, *client], peers)?;
        }
    }
    Ok(())
}
