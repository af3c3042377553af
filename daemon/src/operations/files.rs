//! Reads, lists and edits the files of a running branch, as one of its programs would.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_machine::{Caller, FileJob, FileReport};
use coppice_runtime::Error;
use coppice_runtime::api::{Actor, EditFiles, EditedFiles, FileEntry, ListFiles, ReadFile, Refusal, Step, Update};
use coppice_trace::effect::Reversibility;
use coppice_trace::spawned::Edit;
use coppice_trace::{Event, OsText};

use super::gate::{self, Passage};
use crate::branch::Beside;
use crate::daemon::Daemon;
use crate::history::services::place_of;

const MAX_EDITS: usize = 100_000;
const PART_BYTES: usize = 256 << 10;

/// Has a job done in the branch. `job` is given the folder at which relative paths start.
pub(super) fn perform(
    daemon: &Daemon,
    (beside, actor): (&Beside, &Actor),
    job: impl FnOnce(&Path) -> FileJob,
    given: Option<BorrowedFd>,
    caller: &dyn Caller,
) -> Result<(FileReport, Option<OwnedFd>)> {
    let (place, workdir) = place_of(&daemon.store, &beside.machine, actor)?;
    beside.machine.init.do_file_job(place, &job(&workdir), given, caller.hung_up())
}

/// Without `.` or a slash at its end. `..` stays, since only the kernel knows where that leads.
pub(super) fn whole(workdir: &Path, path: &OsText) -> OsText {
    PathBuf::from_iter(workdir.join(path).components()).into()
}

pub(super) fn check_path(path: &OsText) -> Result<()> {
    ensure!(
        !path.is_empty() && !path.bytes().contains(&0),
        Error::invalid("a path can't be empty, or contain a NUL byte")
    );
    Ok(())
}

fn look(
    daemon: &Daemon,
    (branch, actor): (&str, &Actor),
    job: impl FnOnce(&Path) -> FileJob,
    caller: &dyn Caller,
) -> Result<(FileReport, Option<OwnedFd>)> {
    daemon.branches.look_at_the_host_afresh(branch)?;
    let (mut report, file) =
        daemon.branches.beside(branch, caller, |beside| perform(daemon, (&beside, actor), job, None, caller))?;
    report.error.take().map_or(Ok((report, file)), |error| Err(error.into()))
}

pub fn read_file(daemon: &Daemon, ReadFile { branch, path, actor }: ReadFile, caller: &dyn Caller) -> Result<()> {
    check_path(&path)?;
    let (_, file) = look(daemon, (&branch, &actor), |workdir| FileJob::Open(whole(workdir, &path)), caller)?;
    let file = File::from(file.context("the daemon has run out of descriptors")?);
    caller.tell(Update::Opened { size: file.metadata()?.len() });
    loop {
        caller.await_room();
        ensure!(!caller.hung_up().is_set(), "the client left");
        let mut part = Vec::with_capacity(PART_BYTES);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut part)).map_err(io::Error::from)? == 0 {
            return Ok(());
        }
        caller.tell_raw(part);
    }
}

pub fn list_files(daemon: &Daemon, request: ListFiles, caller: &dyn Caller) -> Result<Vec<FileEntry>> {
    let ListFiles { branch, path, depth, actor } = request;
    check_path(&path)?;
    let job = |workdir: &Path| FileJob::List { path: whole(workdir, &path), depth };
    Ok(look(daemon, (&branch, &actor), job, caller)?.0.entries)
}

/// Keeps the whole input in a file first, so that a client which is slow or vanishes holds up and changes nothing.
fn receive(daemon: &Daemon, edits: &mut [Edit], caller: &dyn Caller) -> Result<Option<File>> {
    let mut sizes = Vec::from_iter(
        edits.iter_mut().filter_map(|edit| if let Edit::Write { size, .. } = edit { Some(size) } else { None }),
    );
    let Some((last, others)) = sizes.split_last_mut() else { return Ok(None) };
    let before = others.iter().try_fold(0u64, |sum, size| sum.checked_add((**size)?));
    let before = before.ok_or_else(|| Error::invalid("each write but the last needs its size"))?;
    let (mut file, input) = (tempfile::tempfile_in(daemon.store.scratch())?, File::from(caller.open_input()?));
    // Until the client takes the input up, only its hanging up tells that it has gone.
    while !caller.hung_up().is_set() && !coppice_machine::is_readable(&input) {
        caller.hung_up().wait(&[rustix::event::PollFd::new(&input, rustix::event::PollFlags::IN)], None)?;
    }
    ensure!(!caller.hung_up().is_set(), "the client left");
    let bytes = io::copy(&mut &input, &mut file).context("cannot take the input in")?;
    ensure!(!caller.hung_up().is_set(), "the input broke off, so nothing was changed");
    let expected = before.saturating_add(*last.get_or_insert(bytes.saturating_sub(before)));
    ensure!(bytes == expected, Error::invalid(format!("the input has {bytes} bytes, and the writes take {expected}")));
    file.rewind()?;
    Ok(Some(file))
}

/// Makes the edits, and records those that were done.
pub(super) fn apply(
    daemon: &Daemon,
    beside: &Beside,
    (mut edits, actor, mark): (Vec<Edit>, Actor, Reversibility),
    input: Option<&File>,
    caller: &dyn Caller,
) -> Result<FileReport> {
    let job = |workdir: &Path| {
        for edit in &mut edits {
            if let Edit::Move { to, .. } = edit {
                *to = whole(workdir, to);
            }
            let (Edit::Write { path, .. }
            | Edit::MakeFolder { path, .. }
            | Edit::Link { path, .. }
            | Edit::Remove { path }
            | Edit::Move { path, .. }) = edit;
            *path = whole(workdir, path);
        }
        FileJob::Edit(edits.clone())
    };
    let (report, _) = perform(daemon, (beside, &actor), job, input.map(AsFd::as_fd), caller)?;
    edits.truncate(report.edited);
    if !edits.is_empty() {
        let _in_use = daemon.store.in_use();
        let files = (input.is_some() && !beside.can_step()).then(|| beside.branch.interim()).transpose()?;
        let Actor { user, service } = actor;
        beside.record(Event::Edited { edits, user, service, files: files.map(|(_, id)| id), mark });
    }
    Ok(report)
}

pub fn edit_files(daemon: &Daemon, request: EditFiles, caller: &dyn Caller) -> Result<EditedFiles> {
    let EditFiles { branch, mut edits, actor } = request;
    if !(1..=MAX_EDITS).contains(&edits.len()) {
        bail!(Error::invalid(format!("a request has 1 to {MAX_EDITS} edits")));
    }
    let mut lines = Vec::new();
    for edit in &edits {
        check_path(edit.path())?;
        if let Edit::Move { path, .. } | Edit::Link { target: path, .. } = edit {
            check_path(path)?;
        }
        lines.push(shlex::try_join(edit.as_words().iter().map(String::as_str))?);
    }
    let kept_back = |refusal, step| Ok(EditedFiles { entries: Vec::new(), step, refusal: Some(refusal) });
    let mark = match gate::ask(daemon, &branch, lines.join("\n").into(), caller)? {
        Passage::Allowed(mark) => mark.unwrap_or_default(),
        Passage::Refused(refusal, step) => return kept_back(refusal, step),
        Passage::Answered(answer, by, step) => {
            return kept_back(Refusal { by, reason: answer.output, was_undone: false }, step);
        }
    };
    let input = receive(daemon, &mut edits, caller)?;
    daemon.branches.look_at_the_host_afresh(&branch)?;
    daemon.branches.beside(&branch, caller, |mut beside| {
        let FileReport { entries, edited, error, .. } =
            apply(daemon, &beside, (edits, actor, mark), input.as_ref(), caller)?;
        drop(input);
        let step = if edited > 0 { beside.step(&|warning| caller.warn(warning))? } else { None };
        let refusal = step.as_ref().and_then(Step::refusal).filter(|refusal| refusal.was_undone);
        error.map_or(Ok(EditedFiles { entries, step, refusal }), |error| Err(error.into()))
    })
}
