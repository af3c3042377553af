//! GnuTLS's generators, from version 3.6 on: for each thread, one for nonces and one for all else, side by side.
//!
//! Each keeps the number of forks that the library had counted when it was seeded, and takes a new seed on another.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::{ANY, Shape, Subject, WORD, just};

/// ChaCha's state starts with these two words.
pub const MARK: u64 = u64::from_le_bytes(*b"expand 3");
const SECOND: u64 = u64::from_le_bytes(*b"2-byte k");
const COUNT: RangeInclusive<u64> = 0..=1 << 40;
const FORKS: RangeInclusive<u64> = 0..=u32::MAX as u64;
const TIME: RangeInclusive<u64> = 1..=1 << 36;

/// Twice: ChaCha's constant, key, block number and nonce; the bytes given; the forks; when it was seeded.
#[rustfmt::skip]
pub const SHAPE: Shape = Shape {
    words: &[
        just(MARK), just(SECOND), ANY, ANY, ANY, ANY, COUNT, ANY, COUNT, FORKS, TIME,
        just(MARK), just(SECOND), ANY, ANY, ANY, ANY, COUNT, ANY, COUNT, FORKS, TIME,
    ],
    marks: &[0],
    refresh,
};

fn refresh(subject: &Subject, start: u64) -> Result<()> {
    [9, 20].into_iter().try_for_each(|forks| subject.write(start + forks * WORD, u32::MAX))
}
