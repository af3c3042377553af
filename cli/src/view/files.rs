//! The files that a step changed, or in which two steps differ.

use anyhow::Result;
use coppice_runtime::api::{self, Change, ChangeKind, Patch};
use coppice_runtime::{Client, Id};
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use super::text::{clipped, with_line_endings};
use crate::render::one_line;

const MOST_FILES: usize = 500;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AskDiff {
    from: Id,
    to: Id,
}

#[derive(Serialize)]
struct File {
    path: String,
    change: ChangeKind,
    /// What its patch doesn't show, such as that it is a link.
    remarks: Vec<String>,
    insertions: u64,
    deletions: u64,
    patch: String,
}

#[derive(Serialize)]
pub struct Files {
    count: usize,
    /// A line on the changes that are no part of the work.
    left_out: Option<String>,
    first: Vec<File>,
}

fn kind_of(mode: u32) -> &'static str {
    match FileType::from_raw_mode(mode) {
        FileType::Symlink => "link",
        FileType::Directory => "folder",
        FileType::Fifo => "FIFO",
        FileType::Socket => "socket",
        _ => "file",
    }
}

fn file(change: &Change) -> File {
    let modes = change.old_mode.zip(change.new_mode);
    let kind = kind_of(change.new_mode.or(change.old_mode).unwrap_or_default());
    let mut remarks = Vec::from_iter((kind != "file").then(|| kind.to_owned()));
    if let Some((old, new)) = modes.filter(|(old, new)| old != new) {
        remarks.push(format!("mode {:o} becomes {:o}", old & 0o7777, new & 0o7777));
    }
    let (insertions, deletions, patch) = match &change.patch {
        Some(Patch::Text { hunks, insertions, deletions }) => {
            let (patch, endings) = with_line_endings(&hunks.to_string());
            let is_empty = patch.is_empty() && modes.is_none()
                || patch.lines().next().is_some_and(|it| it.ends_with(" +0,0 @@") && modes.is_some());
            remarks.extend(endings.or((is_empty && kind == "file").then_some("empty")).map(str::to_owned));
            (*insertions, *deletions, clipped(&patch))
        }
        _ => {
            remarks.extend((kind == "file").then(|| "binary, or too large to compare".to_owned()));
            Default::default()
        }
    };
    File { path: one_line(&change.path), change: change.change, remarks, insertions, deletions, patch }
}

pub fn files(mut changes: Vec<Change>) -> Files {
    let left_out = Change::keep_work(&mut changes).map(|line| one_line(&line));
    Files { count: changes.len(), left_out, first: changes.iter().take(MOST_FILES).map(file).collect() }
}

pub fn between(client: &Client, AskDiff { from, to }: AskDiff) -> Result<Files> {
    let mut request = api::Diff::new(to.to_string());
    (request.from, request.with_patches, request.work_only) = (Some(from.to_string()), true, true);
    Ok(files(client.call(&request)?))
}
