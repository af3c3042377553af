//! Sparse files as GNU tar and bsdtar write them in a PAX archive, which the tar library takes for plain ones.
//!
//! Such an entry holds only the parts that have data, mostly under a made-up name. Their map is in its attributes, or from
//! version 1.0 on at the start of its body.

use std::io::{self, Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::{Content, OsText, Writer};

const BLOCK: usize = 512;
const MAX_PARTS: u64 = 10_000_000;

#[derive(Default)]
pub struct Sparse {
    pub name: Option<PathBuf>,
    size: Option<u64>,
    is_map_in_body: bool,
    /// Offsets and lengths in turn.
    map: Vec<u64>,
}

fn number(text: &[u8]) -> Result<u64> {
    std::str::from_utf8(text).ok().and_then(|text| text.parse().ok()).context("its sparse map is malformed")
}

/// A count and then that many pairs, each number on a line, in whole blocks.
fn map_in(body: &mut impl Read) -> Result<Vec<u64>> {
    let (mut numbers, mut line, mut block) = (Vec::new(), Vec::new(), [0; BLOCK]);
    loop {
        body.read_exact(&mut block).context("its sparse map is cut short")?;
        for byte in block {
            if byte != b'\n' {
                line.push(byte);
                ensure!(line.len() <= 20, "its sparse map is malformed");
                continue;
            }
            numbers.push(number(&std::mem::take(&mut line))?);
            ensure!(numbers[0] <= MAX_PARTS, "it has more than {MAX_PARTS} parts");
            if numbers.len() as u64 == 1 + 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

impl Sparse {
    pub fn of(entry: &mut tar::Entry<impl Read>) -> Result<Option<Self>> {
        let mut found = None;
        for attribute in entry.pax_extensions()?.into_iter().flatten().flatten() {
            let Some(key) = attribute.key_bytes().strip_prefix(b"GNU.sparse.") else { continue };
            let (sparse, value): (&mut Self, _) = (found.get_or_insert_default(), attribute.value_bytes());
            match key {
                b"name" => sparse.name = Some(OsText::from_bytes(value).path().to_owned()),
                b"size" | b"realsize" => sparse.size = Some(number(value)?),
                b"major" if number(value)? > 1 => bail!("it is sparse in an unknown format"),
                b"major" => sparse.is_map_in_body = value == b"1",
                b"offset" | b"numbytes" => sparse.map.push(number(value)?),
                b"map" => sparse.map = value.split(|byte| *byte == b',').map(number).collect::<Result<_>>()?,
                _ => {}
            }
        }
        Ok(found)
    }

    /// The holes are never read, so they cost nothing however large they are.
    pub fn store(self, mut body: impl Read, writer: &mut Writer) -> Result<Content> {
        let size = self.size.context("it is sparse, and has no size")?;
        let map = if self.is_map_in_body { map_in(&mut body)? } else { self.map };
        let (parts, []) = map.as_chunks() else { bail!("its sparse map is malformed") };
        let mut end = 0;
        for [offset, length] in parts {
            let next = offset.checked_add(*length).filter(|next| *offset >= end && *next <= size);
            end = next.context("its sparse map is out of order")?;
        }
        let mut file = tempfile::tempfile_in(writer.scratch())?;
        file.set_len(size).context("it is too large")?;
        for [offset, length] in parts {
            file.seek(io::SeekFrom::Start(*offset))?;
            ensure!(
                io::copy(&mut (&mut body).take(*length), &mut file)? == *length,
                "it is shorter than its sparse map"
            );
        }
        file.rewind()?;
        Ok(Content::store_file(writer, &file, size, None)?)
    }
}
