//! Decides which waiting requests go on, and who answers each: the server, a record, an order, or a refusal.

use coppice_protocols::Endpoint;
use coppice_protocols::layout::mentions;
use coppice_runtime::Keys;
use coppice_trace::effect::EffectKind;
use coppice_trace::model::Source;

use crate::answer::Answer;
use crate::exchange::{Asking, Exchange};
use crate::gateway::Gateway;
use crate::http::Refusal;
use crate::login::{Passage, UNAUTHORIZED};
use crate::network::Relayed;
use crate::route::may_ask_a_model;
use crate::screen::{Clearance, Guard, WILL_RECUR, fault_of_request};
use crate::steering::{Course, Edits};
use crate::unstepped::no_steps_warning;

impl Gateway {
    /// Gets an answer under way for each request that has none. Under a review a request first waits for its step, since
    /// the review may undo that.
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
            if !self.can_afford(&exchange) {
                continue;
            }
            let is_fork_point = exchange.call == fork_point;
            let is_supplied = is_fork_point && exchange.call.is_some() && self.steering.has_answer();
            let asking = match self.passage_of(&exchange.request) {
                Passage::Lapsed if !is_supplied => continue,
                Passage::Outdated if !is_supplied => {
                    let refusal =
                        Refusal(UNAUTHORIZED, "the login has been renewed, and its file has the new one".into());
                    Asking { is_free: true, ..Asking::refusal(&exchange.request, &refusal, &mut Vec::new()) }
                }
                passage => self.ask(&exchange, is_fork_point, (&keys, passage), || is_supervised(EffectKind::ToolCall)),
            };
            exchange.asking.insert(asking).answer.tell(&self.waker);
            self.connections[index].exchange = Some(exchange);
        }
    }

    /// Whether the budget allows this request. The calls in flight count too, or an agent could pass its budget as many
    /// times over as it has connections.
    fn can_afford(&self, exchange: &Exchange) -> bool {
        let allowance = &self.steering.allowance;
        // An agent may leave one answer unread until it has the next.
        let coming = self.connections.iter().filter(|each| !each.awaits_reader());
        let in_flight = || coming.filter_map(|each| each.exchange.as_ref()).map(Exchange::least_cost).sum::<u64>();
        let has_tokens = !exchange.takes_tokens() || allowance.tokens_left().is_none_or(|left| in_flight() < left);
        has_tokens && (exchange.call.is_none() || allowance.why_spent().is_none())
    }

    /// Takes back each request that the server has rejected for a setting which it spells otherwise, to ask it again.
    /// Returns whether there was one.
    pub(crate) fn adapt_settings(&mut self) -> bool {
        let mut has_taken_back = false;
        for exchange in self.connections.iter_mut().filter_map(|connection| connection.exchange.as_mut()) {
            let Some(asking) = exchange.asking.as_mut().filter(|it| it.clearance == Clearance::IfNotRejected) else {
                continue;
            };
            let answer = asking.answer.clone();
            let progress = answer.progress();
            match progress.head.as_ref().map(|head| head.status) {
                None | Some(WILL_RECUR) if progress.ending.is_none() => {}
                Some(WILL_RECUR) if progress.complaint().is_some_and(|it| self.steering.adapt(&it, &asking.edits)) => {
                    (exchange.asking, has_taken_back) = (None, true);
                    self.steering.allowance.refund_step();
                }
                _ => asking.clearance = Clearance::Unknown,
            }
        }
        has_taken_back
    }

    fn ask(
        &mut self,
        exchange: &Exchange,
        is_fork_point: bool,
        (keys, passage): (&Keys, Passage),
        is_gated: impl Fn() -> bool,
    ) -> Asking {
        let request = &exchange.request;
        let step = exchange.call.zip(request.endpoint.as_ref());
        if self.exchanges().any(|each| each.delivered.is_some()) && mentions(&request.body, "conversation") {
            self.note_begun_responses();
        }
        let steering = &mut self.steering;
        let Course { edits, supplied, obstacle } = step.map_or_else(Course::default, |(call, endpoint)| {
            steering.allowance.add_step();
            steering.steer(endpoint, &request.body, call, is_fork_point)
        });
        let body = edits.body.as_ref().unwrap_or(&request.body).clone();
        if let Some((kind, body)) = supplied {
            return Asking::new(
                Answer::whole(200, kind, body),
                Source::Supplied,
                Edits { said: edits.said, ..Edits::default() },
            );
        }
        if let Some(((_, endpoint), recall)) = step.zip(steering.recall.as_mut()) {
            let sent_to = Endpoint { path: edits.path.clone().or(endpoint.path.clone()), ..*endpoint };
            // If the record can't be read, the model is asked instead.
            if let Ok(Some(answer)) = recall.answer(&sent_to, &body, &self.store) {
                return Asking::new(answer, Source::Replayed, edits);
            }
        }
        let obstacle = obstacle.or_else(|| steering.stored.obstacle_to(&request.head.method, &request.head.segments()));
        let unreadable = Guard::of(is_gated(), steering.allowance.counts_calls())
            .and_then(|guard| Some(guard.refusal(WILL_RECUR, &fault_of_request(request, &body, step.is_some())?).1));
        let routed = steering.upstreams().and_then(|upstreams| {
            let target = request.target_with(edits.path.as_deref());
            let (upstreams, keys) = match &passage {
                // The token is listed as a key only so that it is redacted from the response.
                Passage::Vendor(login) => {
                    let keys = login.token.iter().fold(Keys::default(), |keys, token| keys.with("login", token));
                    (upstreams.for_login(&login.name, &login.server)?, keys)
                }
                _ => (upstreams.clone(), upstreams.keys_among(keys)),
            };
            Ok((upstreams.route(request.route.vendor, &target, request.route.has_prefix)?, keys))
        });
        let (destination, keys) = match obstacle.or(unreadable).map_or(routed.map_err(|error| error.to_string()), Err) {
            Ok(routed) => routed,
            Err(reason) => return Asking::refusal(request, &Refusal(WILL_RECUR, reason), &mut self.warnings),
        };
        if step.is_none()
            && may_ask_a_model(&request.head.method, request.head.path())
            && !std::mem::replace(&mut self.has_told_of_unknown_protocol, true)
        {
            self.warnings.push(no_steps_warning(&request.title()));
        }
        let siblings = (step.is_some() && exchange.is_restored).then(|| steering.family_of(request));
        let withholds_login = !matches!(passage, Passage::Plain | Passage::Vendor(_));
        let headers = if step.is_some() { steering.headers.clone() } else { Default::default() };
        let relayed = Relayed { request: request.clone(), body, headers, destination, keys, siblings, withholds_login };
        let answer = self.network.ask(relayed);
        let clearance = match passage {
            _ if step.is_none() => Clearance::Unknown,
            Passage::Vendor(_) => Clearance::IfAuthorized,
            _ => steering.first_clearance(),
        };
        Asking { clearance, ..Asking::new(answer, Source::Upstream, edits) }
    }
}
