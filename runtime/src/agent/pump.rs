//! The thread that moves an agent's bytes. What needs the branch's turn, it leaves to another.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coppice_gateway::Held;
use coppice_trace::Decision;
use rustix::event::{PollFd, PollFlags, poll};

use super::{Agent, Audience, Wires};
use crate::runtime::{STACK_BYTES, Turn};
use crate::supervision::Supervisor;

/// How soon to look again whether a slow client has caught up.
const RETRY: Duration = Duration::from_millis(10);

impl Agent {
    pub fn start(self: &Arc<Self>, supervisor: Supervisor, audience: Arc<Audience>) -> Result<()> {
        self.wires().console.audience = audience.clone();
        let agent = self.clone();
        let pump = move || {
            while agent.pump(&supervisor, &audience) {}
            audience.note_change();
        };
        Ok(std::thread::Builder::new().name("agent".into()).spawn(pump).map(drop)?)
    }

    /// One round. Returns whether there are to be more.
    fn pump(self: &Arc<Self>, supervisor: &Supervisor, audience: &Audience) -> bool {
        self.bell.silence();
        let (mut wires, may_read) = (self.wires(), audience.has_room());
        if wires.is_gone {
            return false;
        }
        if wires.is_sealed {
            drop(wires);
            let _ = poll(&mut [PollFd::new(&self.bell.0, PollFlags::IN)], None);
            return true;
        }
        wires.gateway.advance(|kind| supervisor.attends_to(kind));
        wires.gateway.spill();
        // While a step is being taken these would overtake its events, and a handler would find the step before.
        if !wires.is_attended {
            wires
                .gateway
                .take_news(|| supervisor.runtime.store.writer())
                .into_iter()
                .for_each(|event| supervisor.announce(event));
            wires.gateway.take_held().into_iter().for_each(|held| self.have_decided(&mut wires, held, supervisor));
        }
        wires.gateway.take_warnings().into_iter().for_each(|warning| audience.warn(warning));
        wires.console.send();
        if may_read {
            wires.console.relay();
        }
        wires.notice_exit(Duration::ZERO);
        self.has_moved.notify_all();
        if wires.is_gone {
            return false;
        }
        let is_short_of_threads = self.see_to_duties(&mut wires, supervisor).is_err();

        let mut interests = wires.gateway.interests();
        interests.extend(wires.console.interests(may_read));
        interests.extend(wires.exit.iter().map(|exit| (exit.clone() as _, PollFlags::IN)));
        let retry = (!may_read || is_short_of_threads).then_some(RETRY);
        let patience = retry.or(wires.gateway.time_left().filter(|_| !wires.is_attended && !wires.is_closed));
        drop(wires);
        let polled = interests.iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd.as_fd(), *flags));
        let mut polled: Vec<_> = polled.chain([PollFd::new(&self.bell.0, PollFlags::IN)]).collect();
        let _ = poll(&mut polled, patience.and_then(|time| time.try_into().ok()).as_ref());
        true
    }

    /// Without the branch's turn, which a handler may want for itself.
    fn have_decided(self: &Arc<Self>, wires: &mut Wires, held: Held, supervisor: &Supervisor) {
        let (agent, supervisor, held) = (self.clone(), supervisor.clone(), Arc::new(held));
        let calls = held.clone();
        let deciding = std::thread::Builder::new().name("gate".into()).spawn(move || {
            let asked = calls.effects().zip(calls.namespaces());
            let decisions = asked.map(|(effect, namespace)| supervisor.decide_call(effect, namespace)).collect();
            agent.change(|wires| wires.gateway.settle(&calls, decisions));
        });
        if let Err(error) = deciding {
            let refusal = Decision::refusal("policy", format!("the daemon cannot start a thread: {error}"));
            wires.gateway.settle(&held, held.effects().map(|_| refusal.clone()).collect());
        }
    }

    fn see_to_duties(self: &Arc<Self>, wires: &mut Wires, supervisor: &Supervisor) -> Result<()> {
        if wires.is_attended || !wires.is_going() || wires.duty().is_none() {
            return Ok(());
        }
        let (agent, Supervisor { runtime, branch, .. }) = (self.clone(), supervisor.clone());
        std::thread::Builder::new().name("step".into()).stack_size(STACK_BYTES).spawn(move || {
            // Even while the daemon is stopping, since that may yet be refused. A stop that succeeds ends the agent.
            let mut turn = Turn::of(runtime.slot(&branch));
            if !agent.wires().is_gone
                && let Err(error) = runtime.attend(&mut turn, &branch)
            {
                turn.slot.audience.warn(format!("{error:#}"));
                turn.slot.audience.note_change();
            }
            agent.change(|wires| wires.is_attended = false);
        })?;
        wires.is_attended = true;
        Ok(())
    }
}
