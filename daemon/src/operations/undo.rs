//! Takes back a user's last turn, and brings it back.

use anyhow::{Result, bail};
use coppice_machine::{AgentRecord, Caller};
use coppice_runtime::Error;
use coppice_runtime::api::{Redo, Rollback, RolledBack, Undo, Undone};
use coppice_trace::{Commit, Objects};

use super::rollback::roll_back;
use crate::daemon::Daemon;
use crate::history::prompts::{last_turn, last_work};
use crate::history::revisions::{branch, step_of};

pub fn undo(daemon: &Daemon, request: Undo, caller: &dyn Caller) -> Result<Undone> {
    let watched = request.tells_screen.then(|| daemon.branches.existing(&request.branch)).transpose()?;
    let outcome = take_back(daemon, request, caller);
    if let Some(branch) = watched {
        branch.subscribers.remark(match &outcome {
            Ok(_) => "your last prompt is undone; Ctrl-^ brings it back".to_owned(),
            Err(error) => error.to_string(),
        });
    }
    outcome
}

fn take_back(daemon: &Daemon, request: Undo, caller: &dyn Caller) -> Result<Undone> {
    let Undo { branch: name, words, files_only, .. } = request;
    let head = branch(&daemon.store, &name)?;
    let turn = last_turn(&daemon.store, &name, head.tip, words.as_deref())?;
    let step = daemon.store.refs(|refs| refs.lineage(turn.before))?.step;
    // By the branch's name, since the id of a pulled step has the policy of its latest pull.
    let request = Rollback {
        paused: turn.is_at_work && !files_only,
        files_only,
        ..Rollback::new(&name, format!("{name}@{step}"))
    };
    Ok(Undone { rollback: roll_back(daemon, request, true, caller)?, undone: turn.asked })
}

pub fn redo(daemon: &Daemon, Redo { branch: name }: Redo, caller: &dyn Caller) -> Result<RolledBack> {
    let store = &*daemon.store;
    let head = branch(store, &name)?;
    let tip = store.refs(|refs| refs.lineage(head.tip))?;
    let (base, base_step) = last_work(store, head.tip)?;
    for id in store.refs(|refs| refs.abandoned_by(&name))? {
        let commit: Commit = store.load(id)?;
        let last = commit.saved_after().unwrap_or(id);
        let follows = |earlier, step| anyhow::Ok(commit.step > step && step_of(store, last, step)?.id == earlier);
        // A key that was pressed since the undo may have taken a step, which is no other way.
        if follows(tip.id, tip.step)? || follows(base, base_step)? && last_work(store, last)?.1 > base_step {
            let record = commit.agent.map(|id| store.load::<AgentRecord>(id)).transpose()?;
            let files_only = !commit.is_complete();
            // A turn that was undone half-way goes on only where its user has keys to stop it with.
            let paused = !files_only && record.is_some_and(|record| !record.is_at_rest() && record.terminal.is_none());
            return roll_back(
                daemon,
                Rollback { paused, files_only, ..Rollback::new(name, id.to_string()) },
                true,
                caller,
            );
        }
    }
    let error = Error::conflict(format!(
        "{name} has nothing to redo: no undo or rollback has left steps behind that follow its last"
    ));
    bail!(error.hint(format!("`coppice log {name} --graph` draws all that was left behind")))
}
