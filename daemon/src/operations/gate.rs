//! Asks a branch's gates about work that runs beside its shell. They see it as a command.

use anyhow::{Result, ensure};
use coppice_machine::Caller;
use coppice_runtime::api::{Refusal, Step};
use coppice_trace::OsText;
use coppice_trace::effect::{Effect, EffectKind, Reversibility, Substitute, Verdict};

use crate::daemon::Daemon;

pub enum Passage {
    /// With the gates' mark.
    Allowed(Option<Reversibility>),
    Refused(Refusal, Option<Step>),
    Answered(Substitute, String, Option<Step>),
}

/// What doesn't pass is recorded in a step. No lock is held meanwhile, so a gate holds up only this.
pub fn ask(daemon: &Daemon, branch: &str, command: OsText, caller: &dyn Caller) -> Result<Passage> {
    let (supervisor, effect) = (daemon.branches.existing(branch)?.supervisor_for(caller)?, Effect::Command { command });
    if !supervisor.attends_to(EffectKind::Command) {
        return Ok(Passage::Allowed(None));
    }
    let decision = supervisor.decide(effect.clone(), None, &|| caller.hung_up().is_set());
    ensure!(!caller.hung_up().is_set(), "the command was interrupted while it waited to be allowed");
    let Some(event) = decision.event(effect) else { return Ok(Passage::Allowed(decision.mark())) };
    let step = daemon.branches.beside(branch, caller, |mut beside| {
        beside.record(event);
        beside.step(&|warning| caller.warn(warning))
    })?;
    Ok(match decision.verdict {
        Verdict::Answer { answer } => Passage::Answered(answer, decision.by, step),
        Verdict::Refuse { reason } => Passage::Refused(Refusal { by: decision.by, reason, was_undone: false }, step),
        other => anyhow::bail!("{other:?} keeps nothing from running"),
    })
}
