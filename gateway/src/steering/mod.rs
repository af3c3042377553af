//! What a run was told, and the edits to its requests that follow from that.

mod budget;
#[cfg(test)]
mod property;
mod splice;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use budget::Allowance;
use bytes::Bytes;
use coppice_protocols::layout::{self, Layout, mentions};
use coppice_protocols::reply::{self, Complaint, ToolResult, Withheld};
use coppice_protocols::stored::{self, Stored};
use coppice_protocols::upstream::{Upstreams, joined};
use coppice_protocols::{Endpoint, has_substitutes, substitution};
use coppice_trace::Id;
use coppice_trace::model::{Order, Protocol, Reply};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use splice::Splice;

use crate::recall::Recall;
use crate::screen::Clearance;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Steering {
    /// As [`Upstreams`] are written.
    pub upstream: Option<String>,
    /// The upstream was another store's to trust, so no request leaves until one is named.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_upstream: bool,
    pub adds_cache_marks: bool,
    pub allowance: Allowance,
    /// The orders that the next request takes.
    waiting: Vec<Order>,
    splices: Vec<Splice>,
    /// Each model that the agent names, with the one to ask.
    swaps: Vec<(String, String)>,
    /// The model of an order that a request without tools has taken. That may have been a helper's, such as for a title,
    /// so the first request with tools takes the order again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    early_model: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// Later ones override earlier ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    settings: Vec<(Option<Protocol>, String, Value)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recall: Option<Recall>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_files_only_steps: bool,
    /// Whether any request has had tools. From then on one without is a side request, such as for a title, and takes no orders.
    has_offered_tools: bool,
    #[serde(default, skip_serializing_if = "Stored::is_empty")]
    pub stored: Stored,
    /// The digest of each token that the agent has been given as its login.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logins: Vec<Id>,
    /// Whether the model's last turn in a conversation with tools called one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_open_calls: bool,
}

/// What is to be done about one request.
#[derive(Default)]
pub struct Course {
    pub edits: Edits,
    /// The content type and the body of an answer that was given for it.
    pub supplied: Option<(&'static str, String)>,
    /// Why it mustn't be sent.
    pub obstacle: Option<String>,
}

/// How a request goes upstream, where that isn't as the agent sent it.
#[derive(Clone, Default)]
pub struct Edits {
    pub body: Option<Bytes>,
    pub path: Option<String>,
    /// The messages that it is the first to have.
    pub said: Vec<String>,
}

impl Steering {
    pub fn order(&mut self, order: Order) {
        match order {
            Order::Upstream { url } => {
                (self.upstream, self.awaits_upstream) = (Some(joined(self.upstream.as_deref(), &url)), false);
            }
            Order::Budget(budget) => self.allowance.renew(budget),
            Order::Settings { fields, protocol } => {
                self.settings.retain(|(of, name, _)| *of != protocol || !fields.contains_key(name));
                self.settings.extend(fields.into_iter().map(|(name, value)| (protocol, name, value)));
            }
            Order::Headers { headers } => self.headers.extend(headers),
            Order::FilesOnlySteps => self.has_files_only_steps = true,
            Order::Recall { rev, after_step, masks } => self.recall = Some(Recall::new(rev, after_step, masks)),
            order => self.waiting.push(order),
        }
    }

    pub fn upstreams(&self) -> anyhow::Result<Upstreams> {
        Upstreams::parse(self.upstream.as_deref())
    }

    /// Puts a response that the agent never saw after its request, with what came of it.
    pub fn rebut(&mut self, request: &Layout, call: u64, response: &[u8], results: &[ToolResult], remark: &str) {
        let protocol = request.endpoint.protocol;
        let mut withheld = Withheld::new(protocol, stored::is_stored(request), response, results, remark);
        // The server has added the request's items and the turn to the conversation, and now lacks only the results.
        let id = stored::conversation_of(request).and_then(|_| reply::read(protocol, response).id);
        if let Some(id) = &id {
            self.stored.note_response(request, id, false);
            let outcome = reply::outcome_of(protocol, &reply::turn_in(protocol, true, response), results);
            (withheld.turn, withheld.outcome) = (Vec::new(), outcome.unwrap_or(withheld.outcome));
        }
        self.splices.push(Splice::of_turn(request, self.stored.position(request), call, withheld, id.is_some()));
    }

    /// The clearance that a model's response starts with. A server that rejects the request may want other settings,
    /// which [`Steering::adapt`] tries.
    pub fn first_clearance(&self) -> Clearance {
        let may_adapt = self.settings.iter().any(|(_, name, _)| has_substitutes(name));
        if may_adapt { Clearance::IfNotRejected } else { Clearance::Unknown }
    }

    /// No model has answered this request, and the agent may rewrite its history before it asks again.
    pub fn note_failure(&mut self, call: u64) {
        for splice in self.splices.iter_mut().filter(|splice| splice.carried_by == Some(call)) {
            splice.may_be_unread = true;
        }
    }

    /// Whether the next request is answered without asking.
    pub fn has_answer(&self) -> bool {
        self.waiting.iter().any(|order| matches!(order, Order::Answer(_)))
    }

    /// Puts what the server wants in the place of a setting that it has complained of, in a request with these edits.
    /// Returns whether that request is worth sending again. Another may have had the setting replaced already.
    pub fn adapt(&mut self, complaint: &Complaint, edits: &Edits) -> bool {
        let Some((rejected, wanted)) = substitution(complaint) else { return false };
        let replaced = Vec::from_iter(self.settings.extract_if(.., |(_, name, _)| name == rejected));
        for (protocol, _, value) in replaced {
            let fields = wanted.iter().map(|&name| (name.to_owned(), value.clone())).collect();
            self.order(Order::Settings { fields, protocol });
        }
        let has_substitute = self.settings.iter().any(|(_, name, _)| wanted.contains(&&**name));
        has_substitute && edits.body.as_ref().is_some_and(|sent| !mentions(sent, wanted[0]))
    }

    /// What the forks of one request have in common if they share a prefix on one server.
    pub fn family_of(&self, request: &crate::request::Request) -> Id {
        Id::of(format!("{:?} {:?} {}", self.upstream, self.swaps, request.digest()).as_bytes())
    }

    fn settings_for(&self, protocol: Protocol) -> impl Iterator<Item = (&str, &Value)> {
        let settings = self.settings.iter().filter(move |(of, ..)| of.is_none_or(|of| of == protocol));
        settings.map(|(_, name, value)| (&**name, value))
    }

    /// Takes the orders that a request can carry out, and returns the answer if one gives it.
    fn take_orders(&mut self, request: &Layout, call: u64, has_tools: bool) -> Option<Reply> {
        let (position, mut supplied) = (self.stored.position(request), None);
        // A message that only a side request has had, such as for a title, or only one that failed, is said again.
        for splice in self.splices.iter_mut().filter(|splice| has_tools && splice.may_be_unread) {
            let order = Order::Say { text: splice.text.clone() };
            splice.carried_by = splice.reaches(request, &position).then_some(call);
            if splice.carried_by.is_none() && !self.waiting.contains(&order) {
                self.waiting.push(order);
            }
            splice.may_be_unread = false;
        }
        let takes_message = |splices: &[Splice]| {
            let spliced = request.edited(splice::edits(splices, request, &position, call));
            request.codec().takes_user_message(&Layout::of(request.endpoint, &spliced))
        };
        for order in std::mem::take(&mut self.waiting) {
            match order {
                Order::Answer(reply) => supplied = Some(reply),
                Order::Say { text }
                    if takes_message(&self.splices)
                        && let Some(splice) = Splice::at_end(request, position.clone(), call, &text) =>
                {
                    self.splices.push_mut(splice).may_be_unread = !has_tools
                }
                Order::Model { name } if let Some(model) = request.model() => {
                    self.early_model = (!self.has_offered_tools).then(|| name.clone());
                    self.swaps.retain(|(named, _)| *named != model);
                    self.swaps.push((model, name));
                }
                order => self.waiting.push(order),
            }
        }
        supplied
    }

    /// The edits that give a request the run's messages, model and settings, and marks for the cache if it lacks those.
    fn edits(&self, request: &Layout, call: u64, lacks_marks: bool) -> Edits {
        let (codec, model) = (request.codec(), request.model());
        let swap = self.swaps.iter().find(|(named, _)| Some(named) == model.as_ref());
        let (path, mut edits) = swap.map(|(_, name)| codec.with_model(request, name)).unwrap_or_default();
        edits.extend(splice::edits(&self.splices, request, &self.stored.position(request), call));
        edits.extend(if lacks_marks { codec.cache_marks(request) } else { Vec::new() });
        let mut body = (!edits.is_empty()).then(|| request.edited(edits));

        let own = || self.splices.iter().filter(|splice| splice.call == call);
        let needed = Vec::from_iter(own().flat_map(|splice| &splice.fields));
        let settings = Vec::from_iter(self.settings_for(request.endpoint.protocol));
        if !(request.fields.is_empty() || needed.is_empty() && settings.is_empty()) {
            body = Some(Layout::of(request.endpoint, body.as_deref().unwrap_or(request.body)).rewritten(|fields| {
                for (name, value) in needed {
                    fields.entry(name.clone()).or_insert_with(|| layout::raw(value));
                }
                settings.into_iter().for_each(|(name, value)| codec.set(fields, name, value));
            }));
        }
        let said = own().filter(|splice| !splice.is_turn).map(|splice| splice.text.clone()).collect();
        Edits { body: body.map(Into::into), path, said }
    }

    /// Works out a request's edits, and takes the orders that it can carry out. The request that a fork starts at takes
    /// them even if it is a side request.
    pub fn steer(&mut self, endpoint: &Endpoint, body: &[u8], call: u64, is_fork_point: bool) -> Course {
        let has_tools = mentions(body, "tools");
        self.has_offered_tools |= has_tools;
        if let Some(name) = self.early_model.take_if(|_| has_tools) {
            self.waiting.insert(0, Order::Model { name });
        }
        let has_orders = !self.waiting.is_empty() || self.splices.iter().any(|splice| splice.may_be_unread);
        let takes_orders = has_orders && (is_fork_point || has_tools || !self.has_offered_tools);
        // Only Anthropic's protocol has marks, and this spares the others a parse.
        let lacks_marks =
            self.adds_cache_marks && endpoint.protocol == Protocol::Messages && !mentions(body, "cache_control");
        self.stored.forget_repeated(body);
        let is_stored = self.stored.may_edit(body);
        let has_edits =
            !self.splices.is_empty() || !self.swaps.is_empty() || self.settings_for(endpoint.protocol).next().is_some();
        if !(takes_orders || lacks_marks || is_stored || has_edits) {
            return Course::default();
        }

        let request = Layout::of(endpoint, body);
        let reply = if takes_orders { self.take_orders(&request, call, has_tools) } else { None };
        let mut course = Course { edits: self.edits(&request, call, lacks_marks), ..Course::default() };
        let sent = |course: &Course| course.edits.body.clone().unwrap_or_else(|| Bytes::copy_from_slice(body));
        match is_stored.then(|| self.stored.as_sent(&Layout::of(endpoint, &sent(&course)))).transpose() {
            Ok(body) => course.edits.body = body.flatten().map(Into::into).or(course.edits.body),
            Err(obstacle) => course.obstacle = Some(obstacle),
        }
        if let Some(reply) = reply.filter(|_| course.obstacle.is_none()) {
            let (kind, response) = reply::write(&request, &reply);
            if let Some(id) = reply::read(endpoint.protocol, response.as_bytes()).id {
                let turn = reply::turn_in(endpoint.protocol, true, response.as_bytes());
                self.stored.note_supplied(&request, &Layout::of(endpoint, &sent(&course)), &id, &turn);
            }
            course.supplied = Some((kind, response));
        }
        course
    }
}
