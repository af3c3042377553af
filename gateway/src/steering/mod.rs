//! What a run was told, and the edits to its requests that follow from that.

mod budget;
mod marks;
mod settings;
mod splice;

use std::collections::BTreeMap;

use budget::Allowance;
use bytes::Bytes;
use coppice_protocols::layout::{self, Layout};
use coppice_protocols::reply::{self, ToolResult};
use coppice_trace::Id;
use coppice_trace::model::{Order, Protocol, Reply};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use splice::Splice;

use crate::recall::Recall;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Steering {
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
    /// Later ones override earlier ones.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    settings: Vec<(Option<Protocol>, String, Value)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recall: Option<Recall>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_files_only_steps: bool,
    /// From then on a request without tools is a side request, such as for a title, and takes no orders.
    has_offered_tools: bool,
}

/// What is to be done about one request.
#[derive(Default)]
pub struct Course {
    /// To send upstream, unless that is the request as it is.
    pub edited: Option<Bytes>,
    pub said: Vec<String>,
    pub supplied: Option<Reply>,
}

fn contains(body: &[u8], text: &str) -> bool {
    memchr::memmem::find(body, text.as_bytes()).is_some()
}

impl Steering {
    pub fn order(&mut self, order: Order) {
        match order {
            Order::Upstream { url } => (self.upstream, self.awaits_upstream) = (Some(url), false),
            Order::Budget(budget) => self.allowance.renew(budget),
            Order::Settings { fields, protocol } => {
                self.settings.retain(|(of, name, _)| *of != protocol || !fields.contains_key(name));
                self.settings.extend(fields.into_iter().map(|(name, value)| (protocol, name, value)));
            }
            Order::FilesOnlySteps => self.has_files_only_steps = true,
            Order::Recall { rev, after_step, masks } => self.recall = Some(Recall::new(rev, after_step, masks)),
            order => self.waiting.push(order),
        }
    }

    /// Puts a response that the agent never saw after its request, with what came of it.
    pub fn rebut(
        &mut self,
        (protocol, call): (Protocol, u64),
        request: &[u8],
        response: &[u8],
        results: &[ToolResult],
        remark: &str,
    ) {
        let layout = Layout::of(request);
        let is_stored = layout::read(&layout.fields, "store") != Some(false);
        let turn = reply::turn_with_results(protocol, is_stored, response, results, remark);
        self.splices.extend(Splice::at_end(&layout, &turn, call).map(Splice::into_turn));
    }

    /// What the forks of one request have in common if they share a prefix on one server.
    pub fn family_of(&self, request: &crate::request::Request) -> Id {
        Id::of(format!("{:?} {:?} {}", self.upstream, self.swaps, request.digest()).as_bytes())
    }

    /// The request that a fork starts at takes the orders, whatever it is for.
    pub fn steer(&mut self, protocol: Protocol, body: &[u8], call: u64, is_fork_point: bool) -> Course {
        // Inside a string the quotes would be escaped.
        let has_tools = contains(body, "\"tools\"");
        self.has_offered_tools |= has_tools;
        let takes_orders = is_fork_point || has_tools || !self.has_offered_tools;
        let orders = if takes_orders { std::mem::take(&mut self.waiting) } else { Vec::new() };
        let lacks_marks =
            self.adds_cache_marks && protocol == Protocol::Messages && !contains(body, "\"cache_control\"");
        let mut course = Course::default();
        let settings = self.settings.iter().filter(|(of, ..)| of.is_none_or(|of| of == protocol));
        let settings: BTreeMap<_, _> = settings.map(|(_, name, value)| (&**name, value)).collect();
        if orders.is_empty() && settings.is_empty() && self.splices.is_empty() && self.swaps.is_empty() && !lacks_marks
        {
            return course;
        }

        let layout = Layout::of(body);
        let model: Option<String> = layout::read(&layout.fields, "model");
        for order in orders {
            match order {
                Order::Answer(reply) => course.supplied = Some(reply),
                Order::Say { text } if let Some(splice) = Splice::at_end(&layout, &text, call) => {
                    self.splices.push(splice)
                }
                Order::Model { name } if let Some(model) = &model => {
                    self.swaps.retain(|(named, _)| named != model);
                    self.swaps.push((model.clone(), name));
                }
                order => self.waiting.push(order),
            }
        }
        course.said = self
            .splices
            .iter()
            .filter(|each| each.call == call && !each.is_turn)
            .map(|each| each.text.clone())
            .collect();
        let mut edits = splice::edits(&self.splices, &layout, protocol);
        let swap = self.swaps.iter().find(|(named, _)| Some(named) == model.as_ref());
        edits.extend(swap.map(|(_, name)| (layout.span(layout.fields["model"]), serde_json::json!(name).to_string())));
        if lacks_marks {
            edits.extend(marks::edits(&layout));
        }
        let edited = (!edits.is_empty()).then(|| layout.edited(edits));
        course.edited = settings::applied(&settings, edited.as_deref().unwrap_or(body)).or(edited).map(Into::into);
        course
    }
}
