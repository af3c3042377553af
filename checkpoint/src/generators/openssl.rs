//! OpenSSL's DRBGs, from version 1.1.1d on: one for the process, and up to two for each thread.
//!
//! Each keeps the pid under which it was seeded as its `fork_id`, and takes a new seed when `getpid` gives another.

use anyhow::Result;

use super::{Shape, Subject, WORD, just};

/// `DRBG_MAX_LENGTH`.
pub const MARK: u64 = i32::MAX as u64;

/// The most bytes of a request; the least and most of entropy, and of a nonce; the most of two other inputs.
pub const SHAPE: Shape = Shape {
    words: &[just(1 << 16), 16..=32, just(MARK), 8..=16, just(MARK), just(MARK), just(MARK)],
    marks: &[2, 5],
    refresh,
};

fn refresh(subject: &Subject, limits: u64) -> Result<()> {
    let before = |words: u64| limits.saturating_sub(words * WORD);
    let is_code = |words| {
        let region = subject.read(before(words)).and_then(|function| subject.region_at(function));
        region.is_some_and(|region| region.is_executable())
    };
    // From version 3 on the structure has its mechanism's functions. In 1.1.1 it has the number of AES-CTR instead.
    let fork_id = if (12..=14).all(is_code) {
        before(2)
    } else if matches!(subject.read::<[i32; 2]>(before(5)), Some([0 | 1, 904..=906])) {
        before(4)
    } else {
        return Ok(());
    };
    let has_strength = matches!(subject.read::<u32>(before(1)), Some(128 | 192 | 256));
    if has_strength && subject.read(fork_id) == Some(subject.pid) { subject.write(fork_id, 0i32) } else { Ok(()) }
}
