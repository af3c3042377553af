//! File changes, as git prints them.

use std::io::{self, Write};

use anstyle::Style;
use coppice_runtime::api::{Change, ChangeKind, LeftOut, Merge, Merged, Patch, SyncFolder};
use rustix::fs::FileType;

use super::style::{BAD, GOOD, HEADING, HUNK};
use super::{Out, counted, is_active};

const WIDEST_BAR: u64 = 50;

/// A path with a prefix, in quotes and with escapes if it needs them.
fn quoted(prefix: &str, change: &Change) -> String {
    let bytes = change.exact_path().as_os_str().as_encoded_bytes();
    let prefix = if change.path.starts_with('/') { prefix.trim_end_matches('/') } else { prefix };
    if change.path_bytes.is_none() && !change.path.contains(|c: char| is_active(c) || "\"\\\n\t".contains(c)) {
        return format!("{prefix}{}", change.path);
    }
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' | b'\n' | b'\t' => byte.escape_ascii().to_string(),
        b' '..=b'~' => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", bytes.iter().map(escape).collect::<String>())
}

fn mode(mode: u32) -> &'static str {
    match FileType::from_raw_mode(mode) {
        FileType::Symlink => "120000",
        _ if mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

/// The patches of the work, and a line on the rest.
pub fn work(out: &mut Out, changes: &[Change]) -> io::Result<()> {
    let mut changes = changes.to_vec();
    let left_out = Change::keep_work(&mut changes);
    patches(out, &changes)?;
    left_out.iter().try_for_each(|line| writeln!(out, "{}", super::one_line(line)))
}

pub fn patches(out: &mut Out, changes: &[Change]) -> io::Result<()> {
    for change in changes {
        let (old, new) = (quoted("a/", change), quoted("b/", change));
        // git has no header for these, and skips any line that isn't one.
        let is_for_git = |mode: u32| matches!(FileType::from_raw_mode(mode), FileType::RegularFile | FileType::Symlink);
        if let Some(other) = change.new_mode.or(change.old_mode).filter(|mode| !is_for_git(*mode)) {
            let kind = match FileType::from_raw_mode(other) {
                FileType::Directory => "Folder",
                FileType::Fifo => "FIFO",
                _ => "Socket",
            };
            let verb = ["added", "modified", "deleted"][change.change as usize];
            out.line(HEADING, format!("{kind} {} {verb}", quoted("", change)))?;
            continue;
        }
        // Of a mode, git has only whether the file can be executed.
        let has_lines = !matches!(&change.patch, Some(Patch::Text { hunks, .. }) if hunks.is_empty());
        if let Some((old, new)) =
            change.old_mode.zip(change.new_mode).filter(|(old, new)| !has_lines && (old ^ new) & 0o100 == 0)
        {
            out.line(
                HEADING,
                format!("Mode of {} changed from {:o} to {:o}", quoted("", change), old & 0o7777, new & 0o7777),
            )?;
            continue;
        }
        out.line(HEADING, format!("diff --git {old} {new}"))?;
        match (change.old_mode, change.new_mode) {
            (None, Some(new)) => out.line(HEADING, format!("new file mode {}", mode(new)))?,
            (Some(old), None) => out.line(HEADING, format!("deleted file mode {}", mode(old)))?,
            (Some(old), Some(new)) if mode(old) != mode(new) => {
                out.line(HEADING, format!("old mode {}\nnew mode {}", mode(old), mode(new)))?
            }
            _ => {}
        }
        let [old, new] = [(change.old_mode, old), (change.new_mode, new)]
            .map(|(mode, name)| mode.map_or("/dev/null".to_owned(), |_| name));
        match &change.patch {
            Some(Patch::Binary) if let Some(patch) = &change.binary_patch => out.write_all(patch.as_bytes())?,
            Some(Patch::Binary) => writeln!(out, "Binary files {old} and {new} differ")?,
            Some(Patch::Text { hunks, .. }) if !hunks.is_empty() => {
                // A tab ends a name that has spaces in it.
                let [old, new] = [old, new].map(|name| if name.contains(' ') { name + "\t" } else { name });
                out.line(HEADING, format!("--- {old}\n+++ {new}"))?;
                write_hunks(out, hunks.bytes())?;
            }
            _ => {}
        }
    }
    Ok(())
}

fn write_hunks(out: &mut Out, hunks: &[u8]) -> io::Result<()> {
    if !out.is_terminal {
        return out.write_all(hunks);
    }
    unified(out, &String::from_utf8_lossy(hunks))
}

/// The lines of a unified diff, in colour.
pub(super) fn unified(out: &mut Out, diff: &str) -> io::Result<()> {
    diff.lines().try_for_each(|line| {
        let styles = [('+', GOOD), ('-', BAD), ('@', HUNK)];
        out.line(
            styles.iter().find(|(start, _)| line.starts_with(*start)).map_or(Style::new(), |(_, style)| *style),
            line,
        )
    })
}

pub fn name_status(out: &mut Out, changes: &[Change]) -> io::Result<()> {
    changes.iter().try_for_each(|change| {
        let letter = match change.change {
            ChangeKind::Added => 'A',
            ChangeKind::Modified => 'M',
            ChangeKind::Deleted => 'D',
        };
        writeln!(out, "{letter}\t{}", quoted("", change))
    })
}

pub fn stat(out: &mut Out, changes: &[Change]) -> io::Result<()> {
    let lines = |change: &Change| match change.patch {
        Some(Patch::Text { insertions, deletions, .. }) => (insertions, deletions),
        _ => (0, 0),
    };
    let Some(most) = changes.iter().map(lines).map(|(plus, minus)| plus + minus).max() else { return Ok(()) };
    let name_width = changes.iter().map(|change| quoted("", change).chars().count()).max().unwrap_or(0);
    let count_width = most.to_string().len().max(3);
    for change in changes {
        let (name, (plus, minus)) = (quoted("", change), lines(change));
        let count =
            if matches!(change.patch, Some(Patch::Binary)) { "Bin".to_owned() } else { (plus + minus).to_string() };
        let bar = |sign: &str, lines: u64| sign.repeat((lines * WIDEST_BAR).div_ceil(most.max(WIDEST_BAR)) as usize);
        write!(out, " {name:name_width$} | {count:>count_width$}{}", if plus + minus > 0 { " " } else { "" })?;
        out.span(GOOD, bar("+", plus))?;
        out.line(BAD, bar("-", minus))?;
    }
    let (plus, minus) = changes.iter().map(lines).fold((0, 0), |sum, lines| (sum.0 + lines.0, sum.1 + lines.1));
    writeln!(
        out,
        " {} changed, {}(+), {}(-)",
        counted(changes.len(), "file"),
        counted(plus, "insertion"),
        counted(minus, "deletion")
    )
}

/// As [`name_status`], but with one line for all in an ignored folder or a git folder.
fn written(out: &mut Out, changes: &[Change]) -> io::Result<()> {
    let folder_of = |change: &Change| match change.left_out {
        Some(LeftOut::Git) => change.path.split_once(".git/").map(|(above, _)| format!("{above}.git")),
        _ => change.ignored_as.as_ref().map(ToString::to_string).filter(|root| *root != change.path),
    };
    changes.chunk_by(|a, b| folder_of(a).is_some() && folder_of(a) == folder_of(b)).try_for_each(
        |group| match folder_of(&group[0]) {
            Some(folder) if group.len() > 1 => {
                writeln!(out, "M\t{}/ ({} changes)", super::one_line(&folder), group.len())
            }
            _ => name_status(out, group),
        },
    )
}

pub fn synced(out: &mut Out, SyncFolder { branch, dry_run, .. }: &SyncFolder, merged: &Merged) -> io::Result<()> {
    written(out, &merged.changes)?;
    let changes = counted(merged.changes.len(), "change");
    match &merged.step {
        Some(step) => writeln!(out, "Synced {changes} as {branch}@{}", step.commit.step),
        None if *dry_run => writeln!(out, "Would sync {changes}"),
        None => writeln!(out, "There is nothing to bring into {branch}"),
    }
}

pub fn applied(out: &mut Out, changes: &[Change], is_dry_run: bool) -> io::Result<()> {
    written(out, changes)?;
    match changes.len() {
        0 => writeln!(out, "No file in the project folder was changed"),
        count => writeln!(out, "{} {}", if is_dry_run { "Would apply" } else { "Applied" }, counted(count, "change")),
    }
}

pub fn merged(out: &mut Out, Merge { from, into, dry_run, .. }: &Merge, merged: &Merged) -> io::Result<()> {
    written(out, &merged.changes)?;
    let changes = counted(merged.changes.len(), "change");
    match &merged.step {
        Some(step) => writeln!(out, "Merged {changes} of {from} as {into}@{}", step.commit.step),
        None if *dry_run => writeln!(out, "Would merge {changes}"),
        None => writeln!(out, "{into} already has all of {from}"),
    }
}
