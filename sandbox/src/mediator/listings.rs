//! Gives a restored process the rest of a folder that it had begun to read. Its own descriptor is at the end.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::io::Errno;

use super::{Caller, Reply};
use crate::sys;

/// Where a `linux_dirent64` has its length.
const LENGTH_AT: usize = 16;

/// Each open folder with the entries that are to come.
#[derive(Default)]
pub struct Listings(pub Vec<(OwnedFd, Vec<u8>)>);

impl Listings {
    pub fn rest_of(&mut self, folder: &OwnedFd) -> Option<&mut Vec<u8>> {
        // A process that has gone back to the start reads the real folder.
        self.0.retain(|(known, rest)| !rest.is_empty() && rustix::fs::tell(known).is_ok_and(|position| position != 0));
        self.0.iter_mut().find(|(known, _)| sys::is_same_open_file(known, folder)).map(|(_, rest)| rest)
    }

    /// The folders that have entries to come.
    pub fn folders(&self) -> impl Iterator<Item = &OwnedFd> {
        self.0.iter().filter(|(_, rest)| !rest.is_empty()).map(|(folder, _)| folder)
    }

    pub fn answer(&mut self, caller: &Caller) -> Result<Reply> {
        let [number, buffer, capacity, ..] = caller.call.data.args;
        let rest = self.rest_of(&caller.borrow(number as i32)?).context("it is another folder")?;
        let next = |end: &usize| {
            Some(end + usize::from(u16::from_ne_bytes(*rest.get(end + LENGTH_AT..)?.first_chunk()?)).max(1))
        };
        let ends = std::iter::successors(next(&0), next);
        let Some(end) = ends.take_while(|end| *end <= rest.len().min(capacity as u32 as usize)).last() else {
            return Ok(Reply::Done(Err(Errno::INVAL)));
        };
        caller.write(buffer, &rest[..end])?;
        rest.drain(..end);
        Ok(Reply::Done(Ok(end as i64)))
    }
}
