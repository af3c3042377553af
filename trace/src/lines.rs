//! Compares two texts line by line.

use std::time::Duration;

use similar::TextDiff;

/// After this a diff is still right, but no longer the shortest.
const TIMEOUT: Duration = Duration::from_secs(1);

/// Only a line feed ends a line, as for git and patch. Every crate calls this, so the algorithms are compiled once.
pub fn diff_lines<'a>(old: &'a [u8], new: &'a [u8]) -> TextDiff<'a, 'a, [u8]> {
    let [old, new] = [old, new].map(|bytes| Vec::from_iter(bytes.split_inclusive(|byte| *byte == b'\n')));
    TextDiff::configure().timeout(TIMEOUT).newline_terminated(true).diff_slices(&old, &new)
}
