//! Joins two edits of one file.

use similar::TextMerge;

/// A larger file is merged only if one side left its bytes alone.
pub const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Whichever side has changed, or `None` if both have and differ.
pub fn pick<T: PartialEq>(base: T, ours: T, theirs: T) -> Option<T> {
    if ours == base { Some(theirs) } else { (theirs == base || theirs == ours).then_some(ours) }
}

/// `None` if the edits touch the same or neighbouring lines, or a version isn't text.
pub fn lines(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<Vec<u8>> {
    with_markers(base, ours, theirs).filter(|(_, is_marked)| !is_marked).map(|(merged, _)| merged)
}

/// With both versions of the lines that conflict, between git's markers, and whether there are any. `None` if a
/// version isn't text.
pub fn with_markers(base: &[u8], ours: &[u8], theirs: &[u8]) -> Option<(Vec<u8>, bool)> {
    if [base, ours, theirs].iter().any(|bytes| bytes.contains(&0)) {
        return None;
    }
    let (merge, mut merged) = (TextMerge::from_lines(base, ours, theirs), Vec::new());
    merge.to_writer(&mut merged).is_ok().then(|| (merged, merge.is_conflicted()))
}
