//! What a user tells a session.

use std::sync::Arc;

use anyhow::{Result, bail};
use coppice_runtime::session::{Goal, GoalState, Sender};
use coppice_runtime::{Error, Requester, api};

use super::host::Host;
use super::record::{Heartbeat, InboxMessage, Record};
use super::{Instruct, Instruction, Session};
use crate::common::excerpts::first_line;

const MAX_MESSAGE_BYTES: usize = 8 << 20;

fn letter(text: String) -> Result<InboxMessage> {
    match text.len() {
        _ if text.trim().is_empty() => bail!(Error::invalid("the message is empty")),
        ..=MAX_MESSAGE_BYTES => Ok(InboxMessage::new(Sender::User, text)),
        _ => bail!(
            Error::invalid(format!("a message has at most {} MiB", MAX_MESSAGE_BYTES >> 20)).hint("put it in a file")
        ),
    }
}

fn goal_letter(text: String, budget_tokens: Option<u64>) -> Result<InboxMessage> {
    let (words, state) = if text.trim().is_empty() {
        ("[coppice] Your goal is withdrawn.".to_owned(), GoalState::Dropped)
    } else {
        (format!("{text}\n\n[coppice] That is your goal. Call goal.complete() once it is reached."), GoalState::Active)
    };
    let from = if state == GoalState::Active { Sender::User } else { Sender::Notice };
    Ok(InboxMessage { from, goal: Some(Goal::new(text, state, budget_tokens)), ..letter(words)? })
}

impl Host {
    pub fn instruct(self: &Arc<Self>, request: Instruct, requester: &dyn Requester) -> Result<Session> {
        let Instruct { session: name, instruction } = request;
        let before = self.table().describe(&name)?;
        let set_going = |change: &dyn Fn(&mut Record)| self.set_going(&name, change, requester);
        let post = |letter: InboxMessage| {
            set_going(&|record| {
                if record.title.is_empty() {
                    record.title = first_line(&letter.text, 200);
                }
                record.post(letter.clone());
            })
        };
        match instruction {
            Instruction::Deliver { id, .. } if id.is_empty() => bail!(Error::invalid("a delivery needs an id")),
            Instruction::Say { text } => post(letter(text)?)?,
            Instruction::Queue { text } => post(InboxMessage { is_queued: true, ..letter(text)? })?,
            Instruction::Goal { text, budget_tokens } => post(goal_letter(text, budget_tokens)?)?,
            Instruction::Deliver { id, text, wakes: true } => {
                post(InboxMessage { id, from: Sender::Agent, ..letter(text)? })?
            }
            Instruction::Deliver { id, text, .. } => {
                let letter = InboxMessage { id, from: Sender::Notice, ..letter(text)? };
                self.update(&name, |record| record.post(letter))?;
            }
            Instruction::Unqueue => {
                self.update(&name, |record| record.inbox.retain(|letter| letter.from != Sender::User))?
            }
            Instruction::Heartbeat { every_ms, text } => {
                let heartbeat = every_ms.map(|every| Heartbeat::new(every, text)).transpose()?;
                self.update(&name, |record| record.heartbeat = heartbeat)?;
                self.revive(&name, requester)?;
            }
            Instruction::Compact { instructions } => {
                set_going(&|record| record.compaction = Some(instructions.clone()))?
            }
            Instruction::Refine { instructions } => {
                set_going(&|record| record.refinement = Some(instructions.clone()))?
            }
            Instruction::Suspend => {
                let family = self.table().family(&name);
                family.iter().try_for_each(|member| self.change(member, |entry| entry.is_suspended = true))?;
                family.iter().try_for_each(|member| self.hold(member).map(drop))?;
            }
            Instruction::Resume => set_going(&|_| {})?,
            Instruction::Interrupt { with_children } => {
                let members = if with_children { self.table().family(&name) } else { vec![name.clone()] };
                self.interrupt(&members, "it was interrupted")?;
                if before.has_work {
                    self.report(&name, Sender::Notice, "was interrupted by the user")?;
                }
            }
            Instruction::Rollback { rev } => self.roll_back(&name, &rev, requester)?,
            Instruction::Fork { rev, name: copy } => {
                let copy = self.fork(&name, rev.as_deref(), copy, requester)?;
                return self.table().describe(&copy);
            }
            Instruction::Remove => return self.remove(&name).map(|()| before),
        }
        self.table().describe(&name)
    }

    fn set_going(self: &Arc<Self>, name: &str, change: &dyn Fn(&mut Record), requester: &dyn Requester) -> Result<()> {
        let root = {
            let mut table = self.table();
            let (root, is_at_work) = (table.ancestry(name).pop(), table.root(name)?.is_running());
            if !is_at_work {
                table.root(name)?.record.renew();
            }
            let record = &mut table.entry(name)?.record;
            change(record);
            (record.stop, record.has_work) = (None, true);
            root.filter(|root| root != name)
        };
        let saved = root.as_deref().into_iter().chain([name]).try_for_each(|name| self.save(name));
        self.revive(name, requester).and(saved)
    }

    fn remove(self: &Arc<Self>, name: &str) -> Result<()> {
        self.halt(name, "it is being removed")?;
        let _still = self.hold(name)?;
        let offspring = self.table().offspring(name);
        offspring.iter().try_for_each(|child| self.remove(child))?;
        Ok(self.client.call(&api::Discard::new(name)).map(drop)?)
    }
}
