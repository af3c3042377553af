//! Tells whether some bytes are those of a known chunk, ten times as quickly as hashing them.
//!
//! A fingerprint is Rabin's: the remainder by an irreducible polynomial of degree 64, which is drawn at random and stays in
//! this process. Two chunks of one length that differ, however they were chosen, have the same one with a chance under 2^-42:
//! their difference has at most 2^15 such factors, of over 2^57.

use std::collections::HashMap;

use crc_fast::CrcParams;
use parking_lot::Mutex;

use crate::{Id, Result};

/// Enough for the chunks of about 16 GiB of files.
const MAX_KNOWN: usize = 1 << 18;

pub(super) struct Fingerprints {
    params: CrcParams,
    /// With each chunk's length.
    known: Mutex<HashMap<Id, (usize, u64)>>,
}

/// Over GF(2), modulo x^64 + `low`.
fn multiply(a: u64, b: u64, low: u64) -> u64 {
    (0..64).rev().fold(0, |product: u64, bit| (product << 1) ^ ((product >> 63) * low) ^ ((b >> bit & 1) * a))
}

/// Rabin's test of x^64 + `low`.
fn is_irreducible(low: u64) -> bool {
    const X: u64 = 2;
    let squared = |times| (0..times).fold(X, |power, _| multiply(power, power, low));
    squared(64) == X && squared(32) != X
}

impl Fingerprints {
    pub fn new() -> Result<Self> {
        let mut low = [0; 8];
        while !is_irreducible(u64::from_ne_bytes(low)) {
            rustix::rand::getrandom(&mut low, rustix::rand::GetRandomFlags::empty())?;
        }
        Ok(Self { params: CrcParams::new("", 64, u64::from_ne_bytes(low), 0, false, 0, 0), known: Mutex::default() })
    }

    /// Whether `id` is the hash of `bytes`.
    pub fn matches(&self, id: Id, bytes: &[u8]) -> bool {
        let own = (bytes.len(), crc_fast::checksum_with_params(self.params, bytes));
        if let Some(known) = self.known.lock().get(&id) {
            return *known == own;
        }
        let is_same = Id::of(bytes) == id;
        let mut known = self.known.lock();
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        known.extend(is_same.then_some((id, own)));
        is_same
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first is x^64 + x^4 + x^3 + x + 1. The last is CRC-64/XZ's, which has x + 1 as a factor.
    #[test]
    fn only_an_irreducible_polynomial_is_taken() {
        assert_eq!([0x1b, 0, 1, 0x42f0_e1eb_a9ea_3693].map(is_irreducible), [true, false, false, false]);
    }

    #[test]
    fn a_known_chunk_matches_no_other_bytes() {
        let (fingerprints, mut bytes) = (Fingerprints::new().unwrap(), vec![0; 3000]);
        let id = Id::of(&bytes);
        assert_eq!(
            [2999, 3000, 3000, 2999].map(|end| fingerprints.matches(id, &bytes[..end])),
            [false, true, true, false]
        );
        for at in 0..bytes.len() {
            bytes[at] = 1;
            assert!(!fingerprints.matches(id, &bytes));
            bytes[at] = 0;
        }
    }
}
