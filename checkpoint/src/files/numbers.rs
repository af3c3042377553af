//! Tells the processes that share init's descriptor table under which numbers it opened their files.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use anyhow::{Context, Result};
use coppice_trace::codec;
use serde::{Deserialize, Serialize};

use super::{FileIndex, Opened};
use crate::confinement::LayerId;
use crate::sys;

#[derive(Serialize, Deserialize)]
pub struct Numbers {
    descriptions: Vec<RawFd>,
    /// By file, and whether it is open for writing.
    files: BTreeMap<(FileIndex, bool), RawFd>,
    rulesets: BTreeMap<LayerId, RawFd>,
    clocks: RawFd,
    /// Only for an image with asynchronous I/O.
    null: Option<RawFd>,
}

impl Numbers {
    pub fn of(
        opened: &Opened,
        files: &BTreeMap<(FileIndex, bool), OwnedFd>,
        rulesets: &BTreeMap<LayerId, OwnedFd>,
        clocks: &OwnedFd,
        null: Option<&OwnedFd>,
    ) -> Self {
        Self {
            null: null.map(AsRawFd::as_raw_fd),
            clocks: clocks.as_raw_fd(),
            rulesets: rulesets.iter().map(|(id, fd)| (*id, fd.as_raw_fd())).collect(),
            descriptions: opened.descriptions.iter().map(AsRawFd::as_raw_fd).collect(),
            files: files.iter().map(|(key, fd)| (*key, fd.as_raw_fd())).collect(),
        }
    }

    pub fn publish(&self, board: &OwnedFd) -> Result<()> {
        Ok(std::io::Write::write_all(&mut std::fs::File::from(board.try_clone()?), &codec::pack(self))?)
    }

    pub fn read(board: &OwnedFd) -> Result<Self> {
        let mut bytes = vec![0; rustix::fs::fstat(board)?.st_size as usize];
        rustix::io::pread(board, &mut bytes, 0)?;
        Ok(codec::unpack("list of descriptors", &bytes)?)
    }

    pub fn description(&self, index: usize) -> BorrowedFd<'_> {
        sys::inherited(self.descriptions[index])
    }

    pub fn clocks(&self) -> BorrowedFd<'_> {
        sys::inherited(self.clocks)
    }

    pub fn null(&self) -> Result<BorrowedFd<'_>> {
        self.null.map(sys::inherited).context("/dev/null was not opened")
    }

    pub fn ruleset(&self, id: LayerId) -> BorrowedFd<'_> {
        sys::inherited(self.rulesets[&id])
    }

    pub fn file(&self, key: (FileIndex, bool)) -> Result<BorrowedFd<'_>> {
        self.files.get(&key).map(|number| sys::inherited(*number)).context("a file was not opened")
    }
}
