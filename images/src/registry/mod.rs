//! An image's parts in a registry.

mod login;
mod session;

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use oci_spec::distribution::Reference;
use reqwest::{Response, StatusCode};
use session::Session;
pub use session::client_settings;

use crate::digest::{Checked, Digest};
use crate::manifest::{Blobs, INDEX, MAX_DOCUMENT_BYTES};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Address {
    reference: Reference,
    is_plain: bool,
}

impl Address {
    pub fn parse(text: &str) -> Result<Self> {
        let reference = ["docker://", "https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme));
        let reference: Reference = reference.unwrap_or(text).parse()?;
        let is_plain = text.starts_with("http://") || is_on_loopback(&reference) && !text.starts_with("https://");
        Ok(Self { reference, is_plain })
    }
}

fn is_on_loopback(reference: &Reference) -> bool {
    let registry = reference.registry();
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host).trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let scheme = match (self.is_plain, is_on_loopback(&self.reference)) {
            (true, false) => "http://",
            (false, true) => "https://",
            _ => "",
        };
        write!(f, "{scheme}{}", self.reference.whole())
    }
}

pub struct Registry<'a> {
    session: Session<'a>,
    reference: &'a Reference,
}

impl<'a> Registry<'a> {
    /// `env` is the user's environment, which leads to the logins.
    pub fn connect(address: &'a Address, env: &'a BTreeMap<String, String>) -> Result<Self> {
        Ok(Self { session: Session::new(address, env)?, reference: &address.reference })
    }

    fn download(&self, path: String, accept: &'static str) -> Result<Box<dyn Read + '_>> {
        let (session, response) = (&self.session, self.session.get(&path, accept, 0)?);
        Ok(Box::new(Download { session, path, accept, response, position: 0, received: 0, unread: Bytes::new() }))
    }
}

impl Blobs for Registry<'_> {
    fn file(&self, path: &Path) -> Result<Option<Box<dyn Read + '_>>> {
        if path != Path::new(INDEX) {
            return Ok(None);
        }
        let Some(digest) = self.reference.digest() else {
            let tag = self.reference.tag().unwrap_or("latest");
            return self.download(format!("manifests/{tag}"), MANIFEST_TYPES).map(Some);
        };
        let (digest, mut bytes) = (Digest::try_from(digest.to_owned())?, Vec::new());
        let mut source = Checked::new(self.manifest(&digest)?.take(MAX_DOCUMENT_BYTES), Some(&digest));
        source.read_to_end(&mut bytes)?;
        source.verify().map(|()| Some(Box::new(Cursor::new(bytes)) as _))
    }

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.download(format!("manifests/{digest}"), MANIFEST_TYPES)
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>> {
        self.download(format!("blobs/{digest}"), "*/*")
    }
}

/// A body that goes on from where it broke off.
struct Download<'a> {
    session: &'a Session<'a>,
    path: String,
    accept: &'static str,
    response: Response,
    /// Where the response's next byte is in the whole. It is behind `received` if the server has started over.
    position: u64,
    received: u64,
    unread: Bytes,
}

impl Download<'_> {
    /// Leaves nothing unread only at the end. Only failures in a row count, so a long layer survives a bad line.
    fn refill(&mut self) -> Result<()> {
        let mut attempt = 1;
        while self.unread.is_empty() {
            match self.session.runtime.block_on(self.response.chunk()) {
                Ok(None) => break,
                Ok(Some(chunk)) => {
                    let known = (self.received - self.position).min(chunk.len() as u64);
                    self.position += chunk.len() as u64;
                    (self.unread, self.received) = (chunk.slice(known as usize..), self.received.max(self.position));
                }
                Err(error) => {
                    attempt += 1;
                    ensure!(attempt <= session::TRIES, error.without_url());
                    std::thread::sleep(session::pause_before(attempt));
                    self.response = self.session.get(&self.path, self.accept, self.received)?;
                    self.position =
                        if self.response.status() == StatusCode::PARTIAL_CONTENT { self.received } else { 0 };
                }
            }
        }
        Ok(())
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.refill().map_err(|error| io::Error::other(format!("its download failed: {error:#}")))?;
        (&mut self.unread).reader().read(buffer)
    }
}
