use anyhow::Result;
use coppice_trace::{Content, Output, Writer};

/// How much of each stream a step keeps. The client gets all of it.
const RECORDED_BYTES: usize = 16 << 20;

/// The start of what passed through a stream, for a step to keep.
#[derive(Clone, Default)]
pub struct Recording {
    pub bytes: Vec<u8>,
    pub omitted: u64,
}

impl Recording {
    pub fn add(&mut self, bytes: &[u8]) {
        let kept = bytes.len().min(RECORDED_BYTES - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..kept]);
        self.omitted += (bytes.len() - kept) as u64;
    }

    pub fn store(&self, writer: &mut Writer) -> Result<Output> {
        Ok(Output { content: Content::store(writer, &self.bytes)?, omitted: self.omitted })
    }
}
