//! NSS's one DRBG, which is a static variable of `libfreebl`, beside a pointer to it.
//!
//! It takes a new seed once it has counted 2⁴⁸ requests, and until then hands out the rest of its last block.

use anyhow::Result;

use super::{Subject, WORD, is_of_library};
use crate::memory::pages::PAGE;

/// Offsets in the structure: of the count of requests, which has seven bytes, highest first; of the rest of the last
/// block, which has 32 and then their number; of the length of the pending input, and two flags.
const REQUESTS: u64 = 119;
const BLOCK: u64 = 126;
const FLAGS: u64 = 8352;
/// The library's variables take a third of this.
const MAX_VARIABLES: u64 = 64 * PAGE;

pub fn refresh(subject: &Subject) -> Result<()> {
    let data =
        subject.regions.iter().filter(|each| each.is_writable() && is_of_library(each, subject.files, "libfreebl"));
    for region in data {
        // The variables that start as zeros go on in the anonymous region that follows.
        let end = subject.region_at(region.end).map_or(region.end, |next| next.end);
        let variables = region.start..end.min(region.start + MAX_VARIABLES);
        let pages = variables.clone().step_by(PAGE as usize);
        let words = pages.filter_map(|page| subject.read::<[u64; (PAGE / WORD) as usize]>(page)).flatten();
        for start in words.filter(|word| variables.contains(word) && is_generator(subject, *word)) {
            subject.write(start + REQUESTS, 1u8)?;
            let mut block = [0u8; 32];
            rustix::rand::getrandom(&mut block, rustix::rand::GetRandomFlags::empty())?;
            // Not emptied, since a thread may be about to count its bytes off. Those that were given out stay zero.
            let left = subject.read::<u8>(start + BLOCK + 32).map_or(0, usize::from);
            block[..32 - left].fill(0);
            subject.write(start + BLOCK, block)?;
        }
    }
    Ok(())
}

fn is_generator(subject: &Subject, start: u64) -> bool {
    let is_locked = subject.read(start).is_some_and(|lock| subject.read::<u64>(lock).is_some());
    // After the lock come a byte that says what was hashed last, and the two secrets, of 55 bytes each.
    let has_secrets = subject.read::<[u64; 13]>(start + 2 * WORD).is_some_and(|words| !words.contains(&0));
    is_locked
        && has_secrets
        && matches!(subject.read::<u8>(start + WORD), Some(0..=3))
        && matches!(subject.read::<[u8; 2]>(start + REQUESTS), Some([0 | 1, 0]))
        && matches!(subject.read::<u8>(start + BLOCK + 32), Some(0..=32))
        && matches!(subject.read::<[u32; 3]>(start + FLAGS), Some([0..=8192, 1, 0]))
}
