//! How a command ends: with its reply printed, or with a failure.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use coppice_runtime::api::Refusal;
use coppice_runtime::{Error, ErrorKind};
use serde::Serialize;

use crate::arguments::Format;
use crate::render::{self, Out, printable_json};

/// Writes the items as JSON, or else for people.
pub fn write_items<T: Serialize>(
    out: &mut Out,
    format: Format,
    items: &[T],
    for_people: impl FnOnce(&mut Out, &[T]) -> io::Result<()>,
) -> Result<()> {
    if !format.json {
        return Ok(for_people(out, items)?);
    }
    for item in items {
        writeln!(out, "{}", printable_json(&serde_json::to_string(item)?))?;
    }
    Ok(())
}

/// Writes the items to standard output, and gives the exit status 0.
pub fn print<T: Serialize>(
    format: Format,
    items: &[T],
    for_people: impl FnOnce(&mut Out, &[T]) -> io::Result<()>,
) -> Result<u8> {
    let mut out = Out::new(BufWriter::new(io::stdout().lock()));
    write_items(&mut out, format, items, for_people)?;
    out.flush()?;
    Ok(0)
}

/// Writes a text to the file that `--out` names, or else to standard output.
pub fn save_or_print(file: Option<&Path>, text: &str) -> Result<()> {
    match file {
        Some(path) => std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display())),
        None => Ok(io::stdout().write_all(text.as_bytes())?),
    }
}

pub fn failure_if(has_failed: bool, message: String, hint: Option<&str>) -> Result<u8> {
    if has_failed {
        Err(hint.into_iter().fold(Error::new(ErrorKind::Failed, message), Error::hint).into())
    } else {
        Ok(0)
    }
}

pub fn check_not_refused(refusal: Option<&Refusal>) -> Result<()> {
    match refusal {
        Some(refusal) => Err(Error::new(ErrorKind::Failed, render::refusal(refusal)).into()),
        None => Ok(()),
    }
}
