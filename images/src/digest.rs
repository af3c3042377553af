//! Digests as OCI writes them, and readers that keep count.

use std::fmt;
use std::io::{self, Read};

use anyhow::{Result, bail, ensure};
use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

/// A digest whose form has been checked, so it is safe as part of a path or a URL.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest {
    text: String,
    algorithm: &'static Algorithm,
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let (algorithm, hex) = match text.split_once(':') {
            Some(("sha256", hex)) => (&SHA256, hex),
            Some(("sha512", hex)) => (&SHA512, hex),
            _ => bail!("{text:?} is no SHA-256 or SHA-512 digest"),
        };
        let is_hex = hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        ensure!(is_hex && hex.len() == 2 * algorithm.output_len(), "{text:?} is a malformed digest");
        Ok(Self { text, algorithm })
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&SHA256, bytes).as_ref()))
}

/// Hashes what is read, if a digest is expected of it.
pub struct Checked<'a, R> {
    source: R,
    check: Option<(&'a Digest, Context)>,
}

impl<'a, R: Read> Checked<'a, R> {
    pub fn new(source: R, expected: Option<&'a Digest>) -> Self {
        Self { source, check: expected.map(|digest| (digest, Context::new(digest.algorithm))) }
    }

    /// Reads the rest.
    pub fn verify(mut self) -> Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        let Some((expected, context)) = self.check else { return Ok(()) };
        let found = format!("{}{}", &expected.text[.."sha256:".len()], hex::encode(context.finish().as_ref()));
        ensure!(found == expected.text, "its digest should be {expected}, and is {found}");
        Ok(())
    }
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.check.iter_mut().for_each(|(_, context)| context.update(&buffer[..count]));
        Ok(count)
    }
}

/// Counts what is read, and reports that as progress.
pub struct Counted<'a, R> {
    source: R,
    progress: &'a mut dyn FnMut(u64) -> io::Result<()>,
    pub count: u64,
    /// The first error, since a decoder that reads from this reports it in its own words.
    pub failure: Option<String>,
}

impl<'a, R> Counted<'a, R> {
    pub fn new(source: R, progress: &'a mut dyn FnMut(u64) -> io::Result<()>) -> Self {
        Self { source, progress, count: 0, failure: None }
    }
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.failure.clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)));
        let read = read.and_then(|()| (self.progress)(self.count)).and_then(|()| self.source.read(buffer));
        let count = read.inspect_err(|error| self.failure = Some(error.to_string()))?;
        self.count += count as u64;
        Ok(count)
    }
}
