//! Undoes a step that was refused.

use anyhow::Result;
use coppice_trace::effect::Effect;
use coppice_trace::{Branch, Commit, Event, Objects};

use super::compensation::Aftermath;
use super::review::Draft;
use super::sleep::last_start;
use crate::agent::Agent;
use crate::api::Step;
use crate::live::Origin;
use crate::runtime::{Nobody, Runtime, Turn};

impl Runtime {
    /// Commits a step that has the state of the one before, and starts the branch again from that. With the agent comes
    /// whether the step was its model's doing.
    pub(super) fn undo(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        draft: Draft,
        (by, reason): (String, String),
        agent: Option<(&Agent, bool)>,
        warn: &dyn Fn(String),
    ) -> Result<Step> {
        let (supervisor, before) =
            (self.supervisor(&branch.name, turn.live()?), self.store.load::<Commit>(branch.tip)?);
        let (_, files_only, reseed) = last_start(branch).unwrap_or((branch.tip, false, false));
        let lost = before.gaps.first().filter(|_| !files_only).map(|gap| {
            let running = turn.live.iter().flat_map(|live| coppice_checkpoint::running(live.init_pid()));
            let ended: Vec<_> = running.map(|process| format!("pid {} ({})", process.pid, process.command)).collect();
            format!("step {} is incomplete, since {gap}. These ended: {}", before.step, ended.join(", "))
        });
        let was_refused =
            before.events.iter().any(|event| matches!(event, Event::Refused { effect: Effect::Step { .. }, .. }));
        if was_refused && agent.is_none() && coppice_checkpoint::running(turn.live()?.init_pid()).len() > 1 {
            warn(format!(
                "each undo brings the jobs of {0} back; if one keeps making this change, run `coppice rollback {0} {0} --files-only`",
                branch.name
            ));
        }
        let is_the_branchs = |event: &Event| {
            use Event::*;
            matches!(event, Forked { .. } | RolledBack { .. } | Narrowed { .. } | Steered(_) | Paused { .. } | Resumed)
        };
        let (mut events, mut undone): (Vec<_>, Vec<_>) = draft.commit.events.into_iter().partition(is_the_branchs);
        undone.extend(turn.live()?.egress.take_events());
        turn.replace(None);
        turn.slot.announced.lock().clear();

        let mut writer = self.store.writer();
        let mut before = if files_only || lost.is_some() { before.without_processes() } else { before };
        // Stored again even if it is unchanged, since that of a pulled commit names another store's upstream.
        if let Some(mut record) = self.agent_in(Origin { policy: branch.policy, ..Origin::at(branch.tip, &before) })? {
            if let Some((agent, is_the_models)) = agent {
                record.gateway =
                    agent.wires().gateway.rewind(record.gateway, &undone, is_the_models.then_some(&reason), &writer)?;
            }
            before.agent = Some(writer.save(&record)?);
        }
        events.extend(lost.clone().map(|reason| Event::ProcessesLost { reason }));
        events.push(Event::Refused { effect: Effect::Step { id: draft.id, events: undone }, by, reason });
        let commit = before.followed_by(branch.tip, branch.name.clone(), branch.policy, events);
        let id = writer.save(&commit)?;
        let pending =
            Vec::from_iter(reseed.then_some(Event::RolledBack { from: draft.id, to: id, files_only: false, reseed }));
        let moved = Branch { pending, ..branch.moved_to(id) };
        writer.commit(|refs| {
            refs.add_commit(id, &commit)?;
            refs.abandon(&branch.moved_to(draft.id)).and_then(|()| refs.set_branch(&moved))
        })?;
        self.announce_commit(branch, Some(id), &commit);

        lost.into_iter()
            .for_each(|lost| warn(format!("{} is back with its files but none of its processes: {lost}", branch.name)));
        let mut aftermath = Aftermath::of(supervisor);
        aftermath.add_commit(id, &commit)?;
        aftermath.warnings().for_each(warn);
        self.bring_back(turn, &moved, &Nobody::default())?;
        Ok(Step::new(id, commit))
    }
}
