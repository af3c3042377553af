//! Takes a session's events into steps.

use anyhow::{Result, bail};
use coppice_trace::{Branch, Event, Id};

use super::sleep::check_not_paused;
use crate::Error;
use crate::api::{Append, Record, Step};
use crate::live::Occasion;
use crate::runtime::{Caller, Runtime, Turn};

/// Only the daemon can vouch for the others.
pub fn check_session_events(events: &[Event]) -> Result<()> {
    if !events.iter().all(Event::is_of_session) {
        bail!(Error::invalid("only `observation`, `action`, `state_update` and `evaluation` events can be recorded"));
    }
    Ok(())
}

pub fn check_tip(branch: &Branch, expected: Option<Id>) -> Result<()> {
    if let Some(expected) = expected.filter(|expected| *expected != branch.tip) {
        bail!(Error::conflict(format!("{} is no longer at {}", branch.name, expected.short())));
    }
    Ok(())
}

impl Runtime {
    pub(super) fn add_events(&self, turn: &mut Turn, branch: &Branch, events: Vec<Event>) -> Result<()> {
        events.iter().for_each(|event| self.announce(&branch.name, event.clone()));
        turn.live().map(|live| live.events.extend(events))
    }

    pub fn record(&self, Record { branch, events, at }: Record, caller: &dyn Caller) -> Result<Step> {
        check_session_events(&events)?;
        let (mut turn, branch) = self.turn_of(&branch)?;
        check_tip(&branch, at)?;
        // A run that has paused itself can have a step taken of where it stands.
        if !self.has_agent(&branch)? {
            check_not_paused(&branch)?;
        }
        self.even_if_paused(&mut turn, &branch, caller, |turn| {
            self.add_events(turn, &branch, events)?;
            self.commit_step(turn, &branch, Occasion::Events, &|warning| caller.warn(warning))
        })
    }

    pub fn append(&self, Append { branch, events }: Append, _: &dyn Caller) -> Result<()> {
        check_session_events(&events)?;
        self.branch(&branch)?;
        let slot = self.slot(&branch);
        let Some(appended) = &mut slot.glance.lock().appended else {
            bail!(Error::conflict(format!("{branch} is running no command")));
        };
        events.into_iter().for_each(|event| self.announce(&branch, appended.push_mut(event).clone()));
        Ok(())
    }
}
