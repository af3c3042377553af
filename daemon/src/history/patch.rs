//! Patches for one file, as git writes them.

use std::io::Write;

use anyhow::Result;
use coppice_runtime::api::Patch;
use coppice_trace::{OsText, diff_lines};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use similar::ChangeTag;

use crate::git::Hash;

pub const MAX_TEXT_BYTES: u64 = 8 << 20;
pub const MAX_BINARY_BYTES: u64 = 100 << 20;
const BASE85: &[u8; 85] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line of a binary patch starts with the letter for its number of bytes.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// `None` if a side isn't text.
pub fn text(old: &[u8], new: &[u8]) -> Option<Patch> {
    if [old, new].iter().any(|bytes| bytes.len() as u64 > MAX_TEXT_BYTES || bytes.contains(&0)) {
        return None;
    }
    let diff = diff_lines(old, new);
    let (mut hunks, mut insertions, mut deletions) = (Vec::new(), 0, 0);
    for hunk in diff.unified_diff().iter_hunks() {
        hunks.extend(format!("{}\n", hunk.header()).bytes());
        for line in hunk.iter_changes() {
            insertions += u64::from(line.tag() == ChangeTag::Insert);
            deletions += u64::from(line.tag() == ChangeTag::Delete);
            hunks.extend(line.tag().to_string().bytes().chain(line.value().iter().copied()));
            if !line.value().ends_with(b"\n") {
                hunks.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    Some(Patch::Text { hunks: OsText::from_bytes(hunks), insertions, deletions })
}

/// From the old version to the new, and back. `None` is a file that isn't there.
pub fn binary(versions @ [old, new]: [Option<&[u8]>; 2], hash: Hash) -> Result<String> {
    let id_of = |bytes: &[u8]| {
        let mut digest = ring::digest::Context::new(hash.algorithm());
        digest.update(format!("blob {}\0", bytes.len()).as_bytes());
        digest.update(bytes);
        hex::encode(digest.finish())
    };
    let [old_id, new_id] = versions.map(|bytes| bytes.map_or_else(|| "00".repeat(hash.bytes()), id_of));
    Ok(format!(
        "index {old_id}..{new_id}\nGIT binary patch\n{}{}",
        literal(new.unwrap_or_default())?,
        literal(old.unwrap_or_default())?
    ))
}

fn literal(bytes: &[u8]) -> Result<String> {
    let (mut text, mut encoder) =
        (format!("literal {}\n", bytes.len()), ZlibEncoder::new(Vec::new(), Compression::fast()));
    encoder.write_all(bytes)?;
    for line in encoder.finish()?.chunks(LENGTHS.len()) {
        text.push(LENGTHS[line.len() - 1].into());
        for group in line.chunks(4) {
            let value = u32::from_be_bytes(std::array::from_fn(|place| group.get(place).copied().unwrap_or(0)));
            text.extend((0..5).rev().map(|power| char::from(BASE85[(value / 85u32.pow(power) % 85) as usize])));
        }
        text.push('\n');
    }
    Ok(text + "\n")
}
