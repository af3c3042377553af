//! What happens when the model has had its say: the gate, the goal, and the wait for children.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_runtime::api::{self, Update};
use coppice_runtime::session::{Evaluation, Goal, GoalState, Sender, StateUpdate};
use coppice_runtime::{Event, Id, LogFailure};

use super::conversation::observation;
use super::worker::Worker;
use super::{Cause, Stop};
use crate::common::calls::scrap;
use crate::common::excerpts::last_words;

/// After so many continuations or verdicts in a row that brought nothing, the session stops.
const MAX_STALLS: usize = 3;

#[derive(Default)]
pub struct Stalls {
    /// Since the last cell.
    pub continuations: usize,
    /// Since a file last changed.
    pub verdicts: usize,
}

impl Worker {
    /// Does what follows the model's last word, and tells whether there may be more to do.
    pub fn carry_on(&mut self) -> Result<bool> {
        self.flush()?;
        let (record, goal, name) = (self.me.record()?, self.conversation.open_goal().cloned(), self.me.name.clone());
        let is_active = goal.as_ref().is_some_and(|goal| goal.state == GoalState::Active);
        let is_judged = self.conversation.since_last_action().any(|event| matches!(event, Event::Evaluation(_)));
        let gate = record.setup.gate.filter(|_| !is_active && !is_judged && self.conversation.last_action().is_some());
        let children_are_done =
            |table: &mut super::table::Table| table.children(&name).values().all(|child| table.is_settled(child));
        let awaits_children = (gate.is_some() || is_active) && !children_are_done(&mut self.me.host.table());
        if !awaits_children {
            if let Some(command) = gate
                && !self.judge(command)?
            {
                self.set_goal_state(goal, GoalState::Active)?;
                return Ok(true);
            }
            if !is_active {
                self.set_goal_state(goal.clone(), GoalState::Complete)?;
            }
        }
        if self.read_inbox(true)? {
            return Ok(true);
        }
        self.flush()?;
        match goal.filter(|_| is_active) {
            _ if awaits_children => _ = self.await_news("waiting for its children", children_are_done),
            Some(goal) => self.continue_toward(&goal)?,
            None if self.planning.is_some() => _ = self.await_news("refining", |_| false),
            None => return Ok(false),
        }
        Ok(true)
    }

    fn set_goal_state(&mut self, goal: Option<Goal>, state: GoalState) -> Result<()> {
        goal.into_iter().for_each(|goal| self.push(Event::StateUpdate(StateUpdate::Goal(goal.in_state(state)))));
        self.keep_goal_budget()
    }

    /// Copies the goal's budget to the record, so that children heed it too and no rollback refunds it.
    pub fn keep_goal_budget(&self) -> Result<()> {
        let budget = self.conversation.open_goal().and_then(|goal| goal.budget_tokens);
        if self.me.record()?.goal_budget.map(|(most, _)| most) != budget {
            self.me
                .update(|record| record.goal_budget = budget.map(|most| (most, record.spent.usage.total_tokens())))?;
        }
        Ok(())
    }

    fn continue_toward(&mut self, goal: &Goal) -> Result<()> {
        let opening = match self.me.record()?.heartbeat {
            Some(heartbeat) => {
                let (since, pause) = (Instant::now(), Duration::from_millis(heartbeat.every_ms));
                if !self.await_news("waiting for its heartbeat", |_| since.elapsed() >= pause) {
                    return Ok(());
                }
                heartbeat.words()
            }
            None if self.stalls.continuations == MAX_STALLS => {
                bail!(Stop::new(Cause::Limit, format!("it ran no cell in {MAX_STALLS} continuations toward its goal")))
            }
            None => {
                self.stalls.continuations += 1;
                "[coppice] Go on.".to_owned()
            }
        };
        let text = format!("{opening} Call goal.complete() once your goal is reached. It is:\n{}", goal.text);
        self.push(observation(Sender::Prompt, text));
        Ok(())
    }

    /// Tells whether the gate passes. If not, the model is told.
    fn judge(&mut self, command: String) -> Result<bool> {
        let is_unchanged = |verdict: &&Evaluation| {
            let mut diff = api::Diff::new(self.tip.0.to_string());
            diff.from = Some(verdict.of.to_string());
            verdict.command == command && self.client.call(&diff).is_ok_and(|changes| changes.is_empty())
        };
        let earlier = self.conversation.last_evaluation().filter(is_unchanged).cloned();
        self.stalls.verdicts = if earlier.is_some() { self.stalls.verdicts + 1 } else { 0 };
        let verdict = earlier.clone().map_or_else(|| self.run_gate(command, self.tip.0), Ok)?;
        self.push(Event::Evaluation(verdict.clone()));
        if !verdict.passed {
            let Evaluation { command, output, .. } = verdict;
            let how = if earlier.is_some() { "No file has changed since the gate failed" } else { "The gate failed" };
            self.push(observation(
                Sender::Prompt,
                format!("[coppice] {how}, so you aren't done.\n$ {command}\n{output}"),
            ));
            if self.stalls.verdicts == MAX_STALLS {
                let goal = self.conversation.open_goal().cloned();
                self.set_goal_state(goal, GoalState::Active)?;
                bail!(Stop::new(Cause::Limit, format!("its gate fails, and it changed no file in {MAX_STALLS} tries")));
            }
        }
        Ok(verdict.passed)
    }

    /// Runs the gate in a fork without processes, so that nothing in the agent's shell or kernel has a say.
    fn run_gate(&self, command: String, of: Id) -> Result<Evaluation> {
        self.me.show_activity("running the gate");
        // No child has such a name, and a crash may have left one behind.
        let scratch = format!("{}..gate", self.me.name);
        self.client.call(&scrap(&scratch)).or_debug("discard a scratch branch");
        let mut fork = api::Fork::new(format!("{}@{}", self.me.name, self.tip.1), &scratch);
        fork.files_only = true;
        self.client.call(&fork)?;
        let (mut exec, mut output) = (api::Exec::new(&scratch, &*command), Vec::new());
        exec.timeout_ms = Some(self.me.record()?.setup.cell_timeout_ms());
        let executed = self.me.hasty_client()?.call_with(&exec, |update| {
            if let Update::Stdout { data } | Update::Stderr { data } = update {
                self.me.show_draft(&String::from_utf8_lossy(&data));
                output.drain(..output.len().saturating_sub(64 << 10));
                output.extend(data);
            }
            Ok(())
        });
        self.client.call(&scrap(&scratch))?;
        match executed? {
            api::Executed { refusal: Some(refusal), .. } => {
                bail!("{} refused the gate: {}", refusal.by, refusal.reason)
            }
            api::Executed { was_interrupted: true, .. } => bail!("the gate was interrupted"),
            api::Executed { status, .. } => {
                let how = if status == 124 { ", which it also has when its time runs out" } else { "" };
                let output = format!("{}\n(status {status}{how})", last_words(&output)).trim_start().to_owned();
                Ok(Evaluation::new(command, of, status == 0, output))
            }
        }
    }
}
