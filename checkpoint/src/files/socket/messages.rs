//! Sends Unix sockets what they had yet to read, each message from a socket with its sender's name.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::codec;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Deserialize, Serialize};

use super::names::Name;
use super::peers::Peer;
use super::unix::{Role, Unix, at_address_of};
use super::{Group, options, queue};
use crate::restore::RestoreHost;

/// The least that `net.unix.max_dgram_qlen` is by default. Only a socket's own peer can queue more.
const MOST_FROM_STRANGERS: usize = 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message {
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// The spelling of the sender's name.
    pub sender: Option<Vec<u8>>,
    pub files: Vec<usize>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub credentials: Option<Peer>,
    /// The same name, for a sender that has closed.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub sender_name: Option<Name>,
}

impl Message {
    pub fn is_from(&self, unix: &Unix) -> bool {
        self.is_from_name(unix.name.as_ref())
    }

    pub fn is_from_name(&self, name: Option<&Name>) -> bool {
        let are_alike = |(a, b): (&Name, &Name)| std::mem::discriminant(a) == std::mem::discriminant(b);
        self.sender.as_deref() == name.map(Name::spelling) && self.sender_name.as_ref().zip(name).is_none_or(are_alike)
    }

    /// The datagram socket that has its sender's name.
    pub fn living_sender(&self, group: &Group<Unix>) -> Option<usize> {
        let mut named = group.iter().filter(|(_, (other, _))| other.is_datagram() && other.name.is_some());
        named.find(|(_, (other, _))| self.is_from(other)).map(|(index, _)| *index)
    }

    fn send(&self, from: &OwnedFd, to: Option<&OwnedFd>, open: &[OwnedFd]) -> Result<()> {
        options::enlarge(from)?;
        let files: Vec<_> = self.files.iter().map(|index| open[*index].as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(queue::MAX_FILES), ScmCredentials(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&files)) {
            bail!("a message carries too many descriptors");
        }
        if let Some(sender) = self.credentials {
            control.push(SendAncillaryMessage::ScmCredentials(sender.credentials()));
        }
        let (bytes, flags) = ([IoSlice::new(&self.bytes)], SendFlags::DONTWAIT);
        let sent = match to {
            Some(to) => at_address_of(to, |address| net::sendmsg_addr(from, address, &bytes, &mut control, flags))?,
            None => net::sendmsg(from, &bytes, &mut control, flags)?,
        };
        ensure!(sent == self.bytes.len(), "a socket's buffer is too small for what was unread");
        Ok(())
    }
}

/// Sends each socket its unread messages, and repeats its shutdown.
/// This also connects the datagram sockets that aren't pairs, since a connected one hears only its peer.
pub fn refill(
    group: &Group<Unix>,
    former_peers: BTreeMap<usize, OwnedFd>,
    open: &[OwnedFd],
    outside: &impl RestoreHost,
) -> Result<()> {
    let connect = |from: usize, to: usize| {
        let to = open.get(to).context("a peer is no Unix socket")?;
        at_address_of(to, |address| net::connect(&open[from], address))
    };
    let mut unconnected = BTreeMap::new();
    for (&index, (unix, _)) in group {
        let sender = match unix.role {
            Role::Connected(peer) if net::getpeername(&open[index]).is_ok() => open.get(peer),
            Role::Connected(peer) => unconnected.insert(index, peer).and(None),
            _ => former_peers.get(&index),
        };
        for (place, message) in unix.unread.iter().enumerate() {
            let is_peers =
                |peer: &&usize| unix.unread[place..].iter().all(|it| it.living_sender(group) == Some(**peer));
            if place == MOST_FROM_STRANGERS
                && let Some(peer) = unconnected.get(&index).filter(is_peers)
            {
                connect(index, *peer)?;
            }
            match (sender, message.living_sender(group)) {
                (Some(peer), _) => message.send(peer, None, open)?,
                (None, Some(sender)) => message.send(&open[sender], Some(&open[index]), open)?,
                (None, None) => {
                    message.send(&unix.named(message.sender_name.as_ref(), outside)?, Some(&open[index]), open)?
                }
            }
        }
        if let Role::PeerClosed { is_reset: true } = unix.role {
            net::send(&open[index], &[0], SendFlags::DONTWAIT)?;
        }
    }
    // Nothing but its own peer can connect to a connected socket.
    while let Some((&index, &peer)) =
        unconnected.iter().find(|(index, peer)| unconnected.iter().all(|(other, its)| its != *index || other == *peer))
    {
        connect(index, peer)?;
        unconnected.remove(&index);
    }
    ensure!(unconnected.is_empty(), "datagram sockets are connected in a circle");
    for (index, (unix, _)) in group {
        if let Some(how) = super::shutdown_of(unix.shutdown) {
            net::shutdown(&open[*index], how)?;
        }
    }
    Ok(())
}
