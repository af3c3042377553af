//! Text that a user has typed, whichever editor saved it.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow};

/// What a word processor puts for quotes.
pub const CURLY_QUOTES: [char; 6] = ['“', '”', '„', '‘', '’', '‚'];

/// The text without the byte-order mark and carriage returns of a Windows editor, which would break a command.
pub fn as_typed(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

/// Reads UTF-8 text as [`as_typed`] has it. A NUL byte is an error, since it is a sign of UTF-16.
pub fn typed_text(mut source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes)?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    Ok(as_typed(&text.ok_or_else(|| anyhow!("it isn't UTF-8 text; save it as that, and not as UTF-16 or Latin-1"))?))
}

pub fn typed_file(path: &Path) -> Result<String> {
    typed_text(std::fs::File::open(path)?)
}

/// A word of a shell command that stands for this text.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
