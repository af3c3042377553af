//! One of the agent's connections, which carries one exchange at a time.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use coppice_trace::LogFailure;
use coppice_trace::model::Ending;
use rustix::event::PollFlags;
use serde::{Deserialize, Serialize};

use crate::exchange::Exchange;
use crate::http::{self, Arrival, Framing, Inbox, Refusal, ResponseHead};
use crate::request::Request;
use crate::screen::Clearance;

/// The most that is read or framed at a time.
const PORTION: usize = 1 << 20;

pub struct Connection {
    pub key: u64,
    pub socket: Arc<TcpStream>,
    pub wire: Wire,
    pub exchange: Option<Exchange>,
    pub is_gone: bool,
}

/// The bytes on their way in and out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wire {
    inbox: Inbox,
    #[serde(with = "serde_bytes")]
    outbox: Vec<u8>,
    has_given_go_ahead: bool,
    /// Whether the last response is in the outbox or sent. Input is then thrown away until the agent closes, since a
    /// close with unread bytes is a reset, which could lose the agent that response.
    is_closing: bool,
}

impl Connection {
    pub fn new(key: u64, socket: TcpStream, wire: Wire) -> Self {
        let is_gone = socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true)).is_err();
        Self { key, socket: socket.into(), wire, exchange: None, is_gone }
    }

    pub fn interest(&self) -> PollFlags {
        let when = |holds, flags| if holds { flags } else { PollFlags::empty() };
        when(self.has_room(), PollFlags::IN) | when(!self.wire.outbox.is_empty(), PollFlags::OUT)
    }

    /// Whether more may be read. Most of a request that is sent before its turn waits in the socket.
    fn has_room(&self) -> bool {
        self.is_free() || self.wire.inbox.bytes.len() < PORTION
    }

    fn is_free(&self) -> bool {
        self.exchange.is_none() && self.wire.outbox.is_empty()
    }

    /// Whether the agent has to read before more can be sent.
    pub fn awaits_reader(&self) -> bool {
        !self.wire.outbox.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.wire.inbox.bytes.len() + self.exchange.as_ref().map_or(0, |exchange| exchange.request.body.len())
    }

    pub fn receive(&mut self) {
        if !self.has_room() {
            self.is_gone |= self.socket.take_error().is_ok_and(|error| error.is_some());
            return;
        }
        match (&*self.socket).take(PORTION as u64).read_to_end(&mut self.wire.inbox.bytes) {
            Ok(PORTION) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.is_gone = true,
        }
        if self.wire.is_closing {
            self.wire.inbox = Inbox::default();
        }
    }

    pub fn next_request(&mut self) -> Result<Option<Request>, Refusal> {
        if !self.is_free() || self.wire.inbox.bytes.is_empty() {
            return Ok(None);
        }
        match self.wire.inbox.take_request()? {
            Arrival::Whole(head, body) => {
                self.wire.has_given_go_ahead = false;
                return Request::new(head, body).map(Some);
            }
            Arrival::Partial { awaits_go_ahead: true } if !self.wire.has_given_go_ahead => {
                self.wire.has_given_go_ahead = true;
                self.wire.outbox.extend(http::CONTINUE);
            }
            Arrival::Partial { .. } => {}
        }
        Ok(None)
    }

    /// Sends the whole response to a request that the gateway itself serves.
    pub fn respond(&mut self, request: &Request, json: &str) {
        let head = ResponseHead::of_whole(200, "application/json", json);
        self.wire.outbox.extend(head.encode(Framing::Length, request.head.is_last()));
        self.wire.outbox.extend(json.as_bytes());
        if request.head.is_last() {
            self.close();
        }
    }

    pub fn refuse(&mut self, refusal: &Refusal) {
        self.wire.outbox.extend(refusal.response());
        self.close();
    }

    fn close(&mut self) {
        (self.wire.inbox, self.wire.is_closing) = (Inbox::default(), true);
    }

    /// Sends what has come of the answer, as far as the socket takes it. Returns the exchange once that is all.
    pub fn deliver(&mut self) -> Option<Exchange> {
        while self.flush() {
            let is_over = self.frame();
            if is_over || self.wire.outbox.is_empty() {
                self.flush();
                return self.exchange.take_if(|_| is_over);
            }
        }
        None
    }

    /// Returns whether all has been sent.
    fn flush(&mut self) -> bool {
        if !self.wire.outbox.is_empty() {
            match (&*self.socket).write(&self.wire.outbox) {
                Ok(count) => drop(self.wire.outbox.drain(..count)),
                Err(error) => self.is_gone |= error.kind() != ErrorKind::WouldBlock,
            }
        }
        if self.wire.is_closing && self.wire.outbox.is_empty() {
            self.socket.shutdown(Shutdown::Write).or_debug("shut a connection down");
        }
        self.wire.outbox.is_empty() && !self.is_gone
    }

    /// Moves the next cleared part of the answer into the outbox. Returns whether the answer has ended.
    fn frame(&mut self) -> bool {
        let Some(Exchange { request, awaits_step: false, asking: Some(asking), delivered, .. }) = &mut self.exchange
        else {
            return false;
        };
        let (progress, outbox) = (asking.answer.progress(), &mut self.wire.outbox);
        let Some(head) = &progress.head else {
            // The server gave no response. A reset is the nearest that an accepted connection comes to a refused one.
            if progress.ending.is_some() {
                rustix::net::sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO))
                    .or_debug("reset a connection");
                self.is_gone = true;
            }
            return self.is_gone;
        };
        let (cleared, ending) = match asking.clearance {
            Clearance::Given(_) => (progress.body.len(), progress.ending.as_ref()),
            Clearance::Piecemeal { checked: checked @ 1.., .. } => (checked, None),
            _ => return false,
        };
        let (framing, is_last) = (head.framing(&request.head), request.head.is_last());
        let done = delivered.get_or_insert_with(|| {
            outbox.extend(head.encode(framing, is_last));
            0
        });
        let rest = progress.body.get(*done..cleared).unwrap_or_default();
        framing.append(outbox, &rest[..rest.len().min(PORTION)]);
        *done += rest.len().min(PORTION);
        let Some(ending) = ending.filter(|_| rest.len() <= PORTION) else { return false };
        let is_complete = *ending == Ending::Complete;
        outbox.extend(if is_complete { framing.end() } else { b"" });
        drop(progress);
        if is_last || !is_complete {
            self.close();
        }
        true
    }
}
