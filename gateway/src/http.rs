//! HTTP/1.1 towards the agent. A server library can't be stopped in the middle of a message and carried on elsewhere.

use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use coppice_protocols::{leaves_its_root, segments};
use coppice_trace::model::Response;
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

const MAX_BODY_BYTES: usize = 128 << 20;
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 200;
pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// Whether a header is about one connection, and so isn't passed on.
pub fn is_hop_by_hop(name: &str) -> bool {
    ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"].contains(&name)
        || name.starts_with("proxy-")
}

/// Why a request isn't relayed.
#[derive(Debug)]
pub struct Refusal(pub u16, pub String);

impl Refusal {
    fn too_large() -> Self {
        Self(413, format!("the request is larger than {} MiB", MAX_BODY_BYTES >> 20))
    }

    fn malformed(cause: impl std::fmt::Display) -> Self {
        Self(400, format!("the request is malformed: {cause}"))
    }

    /// The error as JSON, in a shape that the clients of every protocol read.
    pub fn body(&self) -> String {
        let kind = if self.0 < 500 { "invalid_request_error" } else { "api_error" };
        let error = serde_json::json!({ "type": kind, "message": format!("coppice: {}", self.1) });
        serde_json::json!({ "type": "error", "error": error }).to_string()
    }

    pub fn head(&self) -> ResponseHead {
        let reason = self.1.replace(|c: char| c != ' ' && !c.is_ascii_graphic(), "?");
        let mut head = ResponseHead::of_whole(self.0, "application/json", &self.body());
        head.headers.push((Response::REFUSAL_HEADER.into(), reason));
        head
    }

    pub fn response(&self) -> Vec<u8> {
        [self.head().encode(Framing::Length, true), self.body().into_bytes()].concat()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    pub method: String,
    pub target: String,
    is_version_1_0: bool,
    /// With their names in lower case.
    pub headers: Vec<(String, ByteBuf)>,
}

impl Head {
    /// The head with its length in bytes, or `None` if it isn't all there.
    fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Refusal> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        let length = match parsed.parse(&bytes[..bytes.len().min(MAX_HEAD_BYTES)]).map_err(Refusal::malformed)? {
            httparse::Status::Complete(length) => length,
            httparse::Status::Partial if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
            httparse::Status::Partial => {
                return Err(Refusal(431, format!("the headers are larger than {} KiB", MAX_HEAD_BYTES >> 10)));
            }
        };
        let head = Self {
            method: parsed.method.unwrap_or_default().to_owned(),
            target: parsed.path.unwrap_or_default().to_owned(),
            is_version_1_0: parsed.version == Some(0),
            headers: parsed
                .headers
                .iter()
                .map(|each| (each.name.to_ascii_lowercase(), each.value.to_vec().into()))
                .collect(),
        };
        head.check().map(|()| Some((head, length)))
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        if !self.target.starts_with('/') || leaves_its_root(&segments(self.path())) {
            return Err(Refusal::malformed("its target must be a plain path"));
        }
        if self.has("upgrade", "websocket") {
            return Err(Refusal(426, "WebSockets aren't relayed; use HTTP".to_owned()));
        }
        Ok(())
    }

    pub fn path(&self) -> &str {
        self.target.split(['?', '#']).next().unwrap_or_default()
    }

    /// The segments of its path, as they were written.
    pub fn segments(&self) -> Vec<&str> {
        self.path().split('/').filter(|segment| !segment.is_empty()).collect()
    }

    /// The names in its query.
    pub fn parameters(&self) -> impl Iterator<Item = &str> {
        self.target.split(['?', '&']).skip(1).filter_map(|parameter| parameter.split('=').next())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).and_then(|(_, value)| str::from_utf8(value).ok())
    }

    fn has(&self, name: &str, token: &str) -> bool {
        self.header(name).is_some_and(|value| value.split(',').any(|each| each.trim().eq_ignore_ascii_case(token)))
    }

    pub fn is_last(&self) -> bool {
        self.is_version_1_0 || self.has("connection", "close")
    }

    /// Undoes the body's `content-encoding` and drops that header, since only plain JSON can be recorded and edited.
    pub fn decompress(&mut self, body: Bytes) -> Result<Bytes, Refusal> {
        let decoder: Box<dyn Read> = match self.header("content-encoding") {
            None | Some("identity") => return Ok(body),
            Some("gzip") => Box::new(flate2::read::MultiGzDecoder::new(&body[..])),
            Some("zstd") => Box::new(zstd::Decoder::new(&body[..]).map_err(Refusal::malformed)?),
            Some(other) => return Err(Refusal(415, format!("the encoding {other:?} is neither gzip nor zstd"))),
        };
        let mut plain = Vec::new();
        decoder.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut plain).map_err(Refusal::malformed)?;
        self.headers.retain(|(name, _)| name != "content-encoding");
        if plain.len() > MAX_BODY_BYTES { Err(Refusal::too_large()) } else { Ok(plain.into()) }
    }
}

pub enum Arrival {
    Partial { awaits_go_ahead: bool },
    Whole(Head, Bytes),
}

/// What has come from the agent and is no whole request yet.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inbox {
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// Where the chunks are that have come whole.
    chunks: Vec<Range<usize>>,
}

impl Inbox {
    pub fn take_request(&mut self) -> Result<Arrival, Refusal> {
        let Some((head, start)) = Head::parse(&self.bytes)? else {
            return Ok(Arrival::Partial { awaits_go_ahead: false });
        };
        let is_chunked = head.has("transfer-encoding", "chunked");
        let end = if is_chunked {
            self.find_last_chunk(start)?
        } else {
            let length = head.header("content-length").map_or(Ok(0), |length| length.trim().parse::<usize>());
            match length.map_err(|_| Refusal::malformed("its length is no number"))? {
                length @ ..=MAX_BODY_BYTES => Some(start + length).filter(|end| *end <= self.bytes.len()),
                _ => return Err(Refusal::too_large()),
            }
        };
        let Some(end) = end else {
            return Ok(Arrival::Partial { awaits_go_ahead: head.has("expect", "100-continue") });
        };
        let rest = Self { bytes: self.bytes.split_off(end), chunks: Vec::new() };
        let Self { bytes, chunks } = std::mem::replace(self, rest);
        let body = match is_chunked {
            true => chunks.into_iter().map(|chunk| &bytes[chunk]).collect::<Vec<_>>().concat().into(),
            false => Bytes::from(bytes).slice(start..),
        };
        Ok(Arrival::Whole(head, body))
    }

    /// Returns where the request ends.
    fn find_last_chunk(&mut self, start: usize) -> Result<Option<usize>, Refusal> {
        if self.bytes.len() - start > MAX_BODY_BYTES {
            return Err(Refusal::too_large());
        }
        loop {
            let next = self.chunks.last().map_or(start, |last| last.end + 2);
            let parsed = httparse::parse_chunk_size(&self.bytes[next..]).map_err(Refusal::malformed)?;
            let httparse::Status::Complete((line, size)) = parsed else { return Ok(None) };
            let data = next + line;
            if size == 0 {
                let mut trailers = [httparse::EMPTY_HEADER; MAX_HEADERS];
                return Ok(
                    match httparse::parse_headers(&self.bytes[data..], &mut trailers).map_err(Refusal::malformed)? {
                        httparse::Status::Complete((length, _)) => Some(data + length),
                        httparse::Status::Partial => None,
                    },
                );
            }
            let end =
                data + Some(size as usize).filter(|size| *size <= MAX_BODY_BYTES).ok_or_else(Refusal::too_large)?;
            match self.bytes.get(end..end + 2) {
                Some(b"\r\n") => self.chunks.push(data..end),
                Some(_) => return Err(Refusal::malformed("a chunk is longer than it says")),
                None => return Ok(None),
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    /// The head says how long the body is, or the connection's end does.
    Length,
    Chunks,
}

impl Framing {
    pub fn append(self, wire: &mut Vec<u8>, data: &[u8]) {
        match self {
            Self::Chunks if !data.is_empty() => {
                [format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].iter().for_each(|part| wire.extend(*part));
            }
            _ => wire.extend(data),
        }
    }

    pub fn end(self) -> &'static [u8] {
        if self == Self::Chunks { b"0\r\n\r\n" } else { b"" }
    }
}

#[derive(Clone)]
pub struct ResponseHead {
    pub status: u16,
    pub headers: Vec<(String, String)>,
}

impl ResponseHead {
    pub fn of_whole(status: u16, content_type: &str, body: &str) -> Self {
        let headers = [("content-type", content_type.to_owned()), ("content-length", body.len().to_string())];
        Self { status, headers: headers.map(|(name, value)| (name.into(), value)).into() }
    }

    pub fn length(&self) -> Option<usize> {
        self.headers.iter().find(|(name, _)| name == "content-length")?.1.parse().ok()
    }

    /// Fails if a client would turn the body into other text than its bytes are in UTF-8.
    pub fn check_encoding(&self) -> Result<(), String> {
        // Proxies' error pages are often in Latin-1, which has ASCII's meaning for all that is JSON's own.
        let known = ["utf-8", "utf8", "us-ascii", "iso-8859-1"];
        let is_foreign = |charset: &str| !known.contains(&charset.trim_matches([' ', '"']));
        for (name, value) in &self.headers {
            let value = value.to_ascii_lowercase();
            if name == "content-encoding" && !["", "identity"].contains(&&*value) {
                return Err("the server compressed it, though it was asked not to".to_owned());
            }
            let mut charsets = value.split(';').filter_map(|part| part.trim().strip_prefix("charset="));
            if name == "content-type" && charsets.any(is_foreign) {
                return Err("its charset isn't UTF-8".to_owned());
            }
        }
        Ok(())
    }

    pub fn framing(&self, request: &Head) -> Framing {
        let has_no_body = request.method == "HEAD" || matches!(self.status, 204 | 304);
        if has_no_body || request.is_version_1_0 || self.length().is_some() { Framing::Length } else { Framing::Chunks }
    }

    pub fn encode(&self, framing: Framing, is_last: bool) -> Vec<u8> {
        let reason = StatusCode::from_u16(self.status).ok().and_then(|status| status.canonical_reason());
        let mut text = format!("HTTP/1.1 {} {}\r\n", self.status, reason.unwrap_or_default());
        let own = [(framing == Framing::Chunks, ("transfer-encoding", "chunked")), (is_last, ("connection", "close"))];
        let own = own.into_iter().filter_map(|(is_due, header)| is_due.then_some(header));
        for (name, value) in self.headers.iter().map(|(name, value)| (&**name, &**value)).chain(own) {
            text.extend([name, ": ", value, "\r\n"]);
        }
        (text + "\r\n").into_bytes()
    }
}
