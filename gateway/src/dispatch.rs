//! Decides which waiting requests go on, and who answers each: the server, a record, an order, or a refusal.

use coppice_protocols::reply;
use coppice_runtime::Keys;
use coppice_trace::effect::EffectKind;
use coppice_trace::model::Source;

use crate::answer::Answer;
use crate::exchange::{Asking, Exchange};
use crate::gateway::Gateway;
use crate::http::Refusal;
use crate::route::may_ask_a_model;
use crate::screen::{Clearance, Guard, WILL_RECUR, fault_of_request};
use crate::steering::Course;
use crate::unstepped::no_steps_warning;
use crate::upstream::{Outgoing, root_for};

impl Gateway {
    /// Nothing leaves for the model from a step that a review may yet undo.
    pub(crate) fn ask_for_all(&mut self, is_supervised: impl Fn(EffectKind) -> bool) {
        let Some(keys) = self.keys.clone().filter(|_| !self.steering.awaits_upstream) else { return };
        let fork_point =
            self.exchanges().filter(|each| each.is_restored && !each.awaits_step).filter_map(|each| each.call).max();
        let connections = self.connections.iter().enumerate().filter(|(_, each)| !each.is_gone);
        let mut due: Vec<_> = connections
            .filter_map(|(index, each)| Some((index, each.exchange.as_ref()?)))
            .filter(|(_, each)| each.asking.is_none() && !(each.awaits_step && is_supervised(EffectKind::Step)))
            .map(|(index, each)| (index, each.clone()))
            .collect();
        due.sort_by_key(|(_, exchange)| (exchange.call != fork_point, exchange.call));
        for (index, mut exchange) in due {
            if self.can_afford(&exchange) {
                let is_gated = || is_supervised(EffectKind::ToolCall);
                let asking = self.ask(&exchange, exchange.call == fork_point, &keys, is_gated);
                exchange.asking.insert(asking).answer.tell(&self.waker);
                self.connections[index].exchange = Some(exchange);
            }
        }
    }

    /// The calls in flight count too, or an agent could pass its budget as many times over as it has connections.
    fn can_afford(&self, exchange: &Exchange) -> bool {
        let allowance = &self.steering.allowance;
        // An agent may leave one answer unread until it has the next.
        let coming = self.connections.iter().filter(|each| !each.awaits_reader());
        let in_flight = || coming.filter_map(|each| each.exchange.as_ref()).map(Exchange::least_cost).sum::<u64>();
        let has_tokens = !exchange.takes_tokens() || allowance.tokens_left().is_none_or(|left| in_flight() < left);
        has_tokens && (exchange.call.is_none() || allowance.is_spent().is_none())
    }

    fn ask(&mut self, exchange: &Exchange, is_fork_point: bool, keys: &Keys, is_gated: impl Fn() -> bool) -> Asking {
        let (request, steering) = (&exchange.request, &mut self.steering);
        let step = exchange.call.zip(request.protocol);
        let Course { edited, said, supplied } = step.map_or_else(Course::default, |(call, protocol)| {
            steering.steer(protocol, &request.body, call, is_fork_point)
        });
        let body = edited.as_ref().unwrap_or(&request.body).clone();
        let asking = |answer, source, edited| Asking { answer, source, edited, said, clearance: Clearance::Unknown };
        if let Some((_, protocol)) = step {
            steering.allowance.steps += 1;
            if let Some(reply) = supplied {
                let (kind, body) = reply::write(protocol, &request.body, &reply);
                return asking(Answer::whole(200, kind, body), Source::Supplied, None);
            }
            // A record that is gone only costs a call.
            if let Some(Ok(Some(answer))) = steering.recall.as_mut().map(|recall| recall.answer(&body, &self.store)) {
                return asking(answer, Source::Replayed, edited);
            }
        }
        let upstream = steering.upstream.clone();
        let unreadable = fault_of_request(request, &body, step.is_some()).and_then(|fault| {
            Some(Guard::of(is_gated(), steering.allowance.counts_calls())?.refusal(WILL_RECUR, &fault))
        });
        let homeless =
            || root_for(request, upstream.as_deref()).err().map(|error| Refusal(WILL_RECUR, error.to_string()));
        if let Some(refusal) = unreadable.or_else(homeless) {
            return Asking::refusal(request, &refusal, &mut self.warnings);
        }
        if step.is_none()
            && may_ask_a_model(&request.head.method, request.head.path())
            && !std::mem::replace(&mut self.has_told_of_unknown_protocol, true)
        {
            self.warnings.push(no_steps_warning(&request.title()));
        }
        let siblings = (step.is_some() && exchange.is_restored).then(|| steering.family_of(request));
        let answer =
            self.network.ask(Outgoing { request: request.clone(), body, upstream, keys: keys.clone(), siblings });
        asking(answer, Source::Upstream, edited)
    }
}
