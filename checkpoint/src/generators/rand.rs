//! `ThreadRng` of Rust's `rand` 0.8 and 0.9: ChaCha12, with its last four blocks in a buffer, reseeded every 64 KiB.
//!
//! The compiler chooses the layout, so the buffer must prove it by being what the key gives. Both are then replaced. A
//! `StdRng` with a seed of the program's choice has no such threshold, and is left alone.

use std::ops::RangeInclusive;

use anyhow::Result;
use chacha20::ChaCha12Rng;
use chacha20::rand_core::{Rng, SeedableRng};

use super::{Shape, Subject, WORD, just};

/// The threshold.
pub const MARK: u64 = 64 << 10;
const KEY: RangeInclusive<u64> = 1 << 24..=u64::MAX - 1;

/// The key; the next block and the stream; the threshold, and the bytes that are left of it.
pub const SHAPE: Shape =
    Shape { words: &[KEY, KEY, KEY, KEY, 0..=1024, just(0), just(MARK), 0..=MARK], marks: &[6], refresh };

type Buffer = [u8; 256];

/// The four blocks before `next`, or zeros before the first.
fn buffer(key: [u8; 32], next: u64) -> Buffer {
    let (mut generator, mut buffer) = (ChaCha12Rng::from_seed(key), [0; _]);
    if let Some(first) = next.checked_sub(4) {
        generator.set_block_pos(first);
        generator.fill_bytes(&mut buffer);
    }
    buffer
}

fn refresh(subject: &Subject, start: u64) -> Result<()> {
    let Some((mut key, [next, _, _, left])) = subject.read(start).zip(subject.read::<[u64; 4]>(start + 4 * WORD))
    else {
        return Ok(());
    };
    // The buffer follows the count of weak references of an `Rc`. Its own index may lie between it and the key.
    let expected = Some((1u64, buffer(key, next)));
    let is_buffer = |place: &u64| subject.read(place - WORD).zip(subject.read(*place)) == expected;
    let mut places = [0, 2 * WORD].into_iter().filter_map(|gap| start.checked_sub(size_of::<Buffer>() as u64 + gap));
    // A thread that is making the next blocks has counted them off already.
    let is_counted = [MARK, MARK - size_of::<Buffer>() as u64].contains(&(next * 64 + left));
    let Some(place) = places.find(|place| is_counted && *place > WORD && is_buffer(place)) else { return Ok(()) };
    rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())?;
    subject.write(start, key)?;
    subject.write(place, buffer(key, next))
}
