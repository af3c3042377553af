//! Cryptographic random generators, which mustn't give two copies of a process the same bytes.
//!
//! A library notices a `fork` by its pid or by a handler, and a restored process has the same pid and runs no handler.
//! So a step notes where such generators lie, as it reads the written pages, and a restore has each draw a new seed.
//! The search is by the shape of the library's own structure, which finds it in a stripped, static executable too.

mod gnutls;
mod java;
mod nss;
mod openssl;
mod rand;

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use bytemuck::Pod;
pub use java::await_stale_buffers;

use crate::files::Files;
use crate::memory::Region;
use crate::memory::pages::PAGE;
use crate::sys::ptrace::Tracee;

const WORD: u64 = 8;
const ANY: RangeInclusive<u64> = 0..=u64::MAX;

/// A run of 64-bit words that a generator's structure has.
struct Shape {
    /// What each word may be.
    words: &'static [RangeInclusive<u64>],
    /// The places of the *mark*, a constant. The search looks only at every other word, which is always one of these.
    marks: &'static [usize],
    /// Is given the address of the words. It changes nothing unless the rest of the structure is there too.
    refresh: fn(&Subject, u64) -> Result<()>,
}

const SHAPES: [Shape; 3] = [openssl::SHAPE, gnutls::SHAPE, rand::SHAPE];

impl Shape {
    /// Where it starts, if its mark is at `mark`. A word that `read` doesn't give may be anything.
    fn around(&self, mark: u64, read: impl Fn(u64) -> Option<u64>) -> Option<u64> {
        let fits = |start: &u64| {
            let mut words = (*start..).step_by(WORD as usize).zip(self.words);
            words.all(|(address, allowed)| read(address).is_none_or(|word| allowed.contains(&word)))
        };
        self.marks.iter().filter_map(|place| mark.checked_sub(*place as u64 * WORD)).find(fits)
    }
}

/// Adds the addresses of the marks in the whole pages that start at `address`.
///
/// Each page is judged alone, so what is found in one holds until that page is written.
pub fn find_marks(address: u64, pages: &[u8], found: &mut impl Extend<u64>) {
    for (base, page) in (address..).step_by(PAGE as usize).zip(pages.as_chunks::<{ PAGE as usize }>().0) {
        let words = page.as_chunks::<{ WORD as usize }>().0;
        let read =
            |address: u64| words.get((address.checked_sub(base)? / WORD) as usize).map(|w| u64::from_ne_bytes(*w));
        for index in 0..words.len() / 2 {
            if matches!(u64::from_ne_bytes(words[2 * index]), openssl::MARK | gnutls::MARK | rand::MARK) {
                let mark = base + 2 * index as u64 * WORD;
                found.extend(SHAPES.iter().any(|shape| shape.around(mark, read).is_some()).then_some(mark));
            }
        }
    }
}

/// A restored process that has its memory, and has run none of its own code.
pub struct Subject<'a> {
    /// As the process knows it.
    pub pid: i32,
    pub tracee: Tracee,
    /// Its `mem` file.
    pub memory: &'a File,
    pub regions: &'a [Region],
    pub files: &'a Files,
}

impl Subject<'_> {
    /// Has each of its generators take a new seed from the kernel before it gives any more.
    pub fn refresh(&self, marks: &[u64]) -> Result<()> {
        for (mark, shape) in marks.iter().flat_map(|mark| SHAPES.iter().map(move |shape| (*mark, shape))) {
            // A word that can't be read counts as `u64::MAX`, which a shape allows only where it allows anything.
            let start = shape.around(mark, |address| Some(self.read(address).unwrap_or(u64::MAX)));
            start.map_or(Ok(()), |start| (shape.refresh)(self, start))?;
        }
        nss::refresh(self)
    }

    fn region_at(&self, address: u64) -> Option<&Region> {
        let region = self.regions.get(self.regions.partition_point(|region| region.end <= address))?;
        Some(region).filter(|region| region.start <= address)
    }

    /// `None` unless it is all in memory that the process can write, where a generator must be.
    fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let (mut value, last) = (T::zeroed(), address.checked_add(size_of::<T>() as u64 - 1)?);
        [address, last].into_iter().try_for_each(|end| self.region_at(end)?.is_writable().then_some(()))?;
        self.memory.read_exact_at(bytemuck::bytes_of_mut(&mut value), address).ok().map(|()| value)
    }

    fn write<T: Pod>(&self, address: u64, value: T) -> Result<()> {
        Ok(self.tracee.write_bytes(address, bytemuck::bytes_of(&value))?)
    }
}

const fn just(word: u64) -> RangeInclusive<u64> {
    word..=word
}

/// Whether the region maps a file whose name starts with `name`.
fn is_of_library(region: &Region, files: &Files, name: &str) -> bool {
    let found = region.file().and_then(|(file, _)| files.last_path(file)?.file_name());
    found.is_some_and(|found| found.as_encoded_bytes().starts_with(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marks_in(words: &[u64]) -> Vec<u64> {
        let mut found = Vec::new();
        find_marks(PAGE, bytemuck::cast_slice(words), &mut found);
        found
    }

    #[test]
    fn a_shape_is_found_wherever_a_page_ends() {
        const MOST: u64 = openssl::MARK;
        for start in 500..520 {
            let mut words = [0; 1024];
            words[start..][..7].copy_from_slice(&[1 << 16, 32, MOST, 16, MOST, MOST, MOST]);
            let read = |address: u64| Some(words[((address - PAGE) / WORD) as usize]);
            let starts = marks_in(&words).into_iter().filter_map(|mark| openssl::SHAPE.around(mark, read));
            assert_eq!(Vec::from_iter(starts), [PAGE + start as u64 * WORD]);
        }
    }

    #[test]
    fn an_array_of_marks_is_no_generator() {
        for mark in [openssl::MARK, gnutls::MARK, rand::MARK] {
            // A page that starts with the mark may have the rest of a shape before it.
            let noted = marks_in(&[mark; 1024]);
            assert!(noted.iter().all(|address| address.is_multiple_of(PAGE)), "{noted:?}");
            assert!(SHAPES.iter().all(|shape| shape.around(2 * PAGE, |_| Some(mark)).is_none()));
        }
    }
}
