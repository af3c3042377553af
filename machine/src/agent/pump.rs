//! Moves an agent's bytes, until the agent needs something that only its branch can do.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use coppice_gateway::Held;
use coppice_trace::{Decision, LogFailure, Store};
use rustix::event::{PollFd, PollFlags};

use super::{Agent, AgentIo};
use crate::events::{EventLog, Subscribers};
use crate::supervision::Supervisor;

/// How soon to look again whether a slow client has caught up.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Agent {
    /// Moves bytes between the agent, its model and its subscribers. Returns false once the agent is gone.
    ///
    /// Returns true when the agent has a [`super::Need`]. The caller then has another thread see to that and call
    /// [`Agent::finish_need`], and calls this again meanwhile.
    pub fn pump(
        self: &Arc<Self>,
        store: &Store,
        supervisor: &Supervisor,
        log: &EventLog,
        subscribers: &Subscribers,
    ) -> bool {
        loop {
            self.wakeup.clear();
            let (mut io, may_read) = (self.io(), subscribers.has_room());
            if io.is_gone() {
                return false;
            }
            if io.is_sealed {
                drop(io);
                self.wakeup.wait(&[], None).or_warn("wait for the agent to be unsealed");
                continue;
            }
            io.gateway.advance(|kind| supervisor.attends_to(kind));
            io.gateway.spill();
            // While a step is being taken these would overtake its events, and a handler would find the step before.
            if !io.is_being_served {
                io.gateway.take_news(|| store.writer()).into_iter().for_each(|event| log.publish(event));
                io.gateway.take_held().into_iter().for_each(|held| self.ask_about(&mut io, held, supervisor));
            }
            io.gateway.take_warnings().into_iter().for_each(|warning| subscribers.warn(warning));
            let rest_timeout = io.watch_for_rest();
            io.console.stdio.send();
            if may_read {
                io.console.relay();
            }
            io.notice_exit(Duration::ZERO);
            self.has_moved.notify_all();
            if io.is_gone() {
                return false;
            }
            if !io.is_being_served && io.is_going() && io.need().is_some() {
                io.is_being_served = true;
                return true;
            }

            let mut interests = io.gateway.interests();
            interests.extend(io.console.stdio.interests(may_read));
            interests.extend(io.exit.iter().map(|exit| (exit.clone() as _, PollFlags::IN)));
            let time_left = io.gateway.time_left().filter(|_| !io.is_being_served && io.is_open());
            drop(io);
            let polled = interests.iter().map(|(fd, flags)| PollFd::from_borrowed_fd(fd.as_fd(), *flags));
            let timeout = time_left.into_iter().chain(rest_timeout).chain((!may_read).then_some(POLL_INTERVAL)).min();
            self.wakeup.wait(&Vec::from_iter(polled), timeout).or_warn("wait for the agent");
        }
    }

    /// Lets [`Agent::pump`] report the next need.
    pub fn finish_need(&self) {
        self.change(|io| io.is_being_served = false);
    }

    /// Has the supervisor decide about some tool calls, on a thread that holds no lock: a handler may steer the branch.
    fn ask_about(self: &Arc<Self>, io: &mut AgentIo, held: Held, supervisor: &Supervisor) {
        let (agent, supervisor, held) = (self.clone(), supervisor.clone(), Arc::new(held));
        let (calls, span) = (held.clone(), tracing::Span::current());
        let deciding = std::thread::Builder::new().name("gate".into()).spawn(move || {
            let _entered = span.enter();
            let asked = calls.effects().zip(calls.namespaces());
            let decisions = asked.map(|(effect, namespace)| supervisor.decide_call(effect, namespace)).collect();
            agent.change(|io| io.gateway.settle(&calls, decisions));
        });
        if let Err(error) = deciding {
            let refusal = Decision::refusal("policy", format!("the daemon cannot start a thread: {error}"));
            io.gateway.settle(&held, held.effects().map(|_| refusal.clone()).collect());
        }
    }
}
