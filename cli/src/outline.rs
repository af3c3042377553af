//! The graph of steps in brief, laid out in rows, for `log --graph` and the viewer.
//!
//! Rows go depth first. A line of steps keeps its lane, and each fork of it is set in by one, right after the step where
//! it parts. So 500 forks of a step take two lanes.

use std::collections::{HashMap, HashSet};

use coppice_runtime::api::{Branch, Step};
use coppice_runtime::effect::Effect;
use coppice_runtime::model::{Order, Source, Usage};
use coppice_runtime::{Action, Event, Gap, Id};
use jiff::Timestamp;
use serde::Serialize;

use crate::render;

/// From this lane on, the largest line of steps keeps the lane, which adds at most log₂ of the steps' number.
const CROWDED_LANE: usize = 8;

#[derive(PartialEq, Serialize)]
pub struct Node {
    pub id: Id,
    pub parents: Vec<Id>,
    pub branch: String,
    pub step: u64,
    time: Timestamp,
    pub subject: String,
    /// Such as "status 2".
    pub failure: Option<String>,
    pub complete: bool,
    pub refusals: usize,
    /// The latest reward.
    pub reward: Option<f64>,
    /// Each job's latest score.
    scores: Vec<Score>,
    pub notes: usize,
    /// Whether a bisect has found it.
    is_culprit: bool,
    /// Whether it is incomplete only because someone chose so.
    is_files_only: bool,
    has_changes: bool,
    /// The user's words, in a session. A recorded agent's are the subject.
    prompt: Option<String>,
    /// The messages that were added to a request, and that a model then answered.
    said: Vec<String>,
    models: Models,
    /// Whether a fork of it has a recorded agent.
    has_agent: bool,
    tokens: Option<Usage>,
    /// The steps that a review undid.
    #[serde(skip)]
    pub drafts: Vec<Id>,
}

#[derive(PartialEq, Serialize)]
struct Score {
    job: String,
    task: Option<String>,
    reward: f64,
}

/// What a step adds to the knowledge of which model its run asks.
#[derive(Default, PartialEq, Serialize)]
struct Models {
    /// The model that its last request names, or a session's reply.
    named: Option<String>,
    /// The model that from here on is asked in place of the one that the next request to be answered names.
    substitute: Option<String>,
    /// Whether it answers the request of the step before.
    has_response: bool,
}

fn scores(step: &Step) -> Vec<Score> {
    let mut all = Vec::<Score>::new();
    for note in &step.notes {
        if let Event::Scored { by, task, reward, .. } = note {
            all.retain(|earlier| earlier.job != *by);
            all.push(Score { job: by.clone(), task: task.as_deref().map(render::one_line), reward: *reward });
        }
    }
    all
}

impl From<&Step> for Node {
    fn from(step: &Step) -> Self {
        let commit = &step.commit;
        let refused = || {
            commit
                .events
                .iter()
                .filter(|event| !event.is_expected_refusal())
                .filter_map(|event| if let Event::Refused { effect, .. } = event { Some(effect) } else { None })
        };
        let (mut models, mut said, mut prompt, scores) = (Models::default(), Vec::new(), None, scores(step));
        let mut subject = render::subject(step);
        for event in &commit.events {
            match event {
                Event::ModelRequest(request) => models.named = request.model.as_deref().map(render::brief),
                Event::Action(action) => models.named = Some(render::brief(&action.model)),
                Event::Steered(Order::Model { name }) => models.substitute = Some(render::brief(name)),
                Event::ModelResponse(answer) => {
                    models.has_response = true;
                    let was_read = answer.response.is_success() && answer.source != Source::Supplied;
                    said.extend(answer.said.iter().filter(|_| was_read).map(|text| render::brief(text)));
                }
                Event::Observation(_) => prompt = event.prompt().map(render::brief).or(prompt),
                _ => {}
            }
        }
        // The subject names no model, since a substitute may be asked in place of the one in the request.
        if let Some(named) = models.named.as_ref().filter(|_| subject.starts_with("Request ")) {
            subject = subject.replacen(&format!(", naming {named}"), "", 1);
        }
        Self {
            id: step.id,
            parents: commit.parents.clone(),
            branch: commit.branch.clone(),
            step: commit.step,
            time: commit.time,
            subject,
            failure: render::failure(step),
            complete: step.complete,
            refusals: refused().count(),
            reward: scores.last().map(|score| score.reward),
            scores,
            notes: step.notes.len(),
            is_culprit: step.notes.iter().any(|it| matches!(it, Event::Decided { action: Action::Blame { .. }, .. })),
            is_files_only: !step.complete && commit.gaps.iter().all(Gap::is_deliberate),
            has_changes: commit.events.iter().any(|it| matches!(it, Event::FilesChanged { .. } | Event::Merged { .. })),
            prompt,
            said,
            models,
            has_agent: commit.agent.is_some(),
            tokens: step.tokens.map(|tokens| tokens.usage),
            drafts: refused()
                .filter_map(|effect| if let Effect::Step { id, .. } = effect { Some(*id) } else { None })
                .collect(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Row {
    /// A place in [`Outline::nodes`].
    pub node: usize,
    pub lane: usize,
    /// Whether its first parent is in the lane before.
    pub starts_lane: bool,
    /// Whether no branch has it in its history.
    pub is_abandoned: bool,
}

/// A node keeps its place as others are added.
#[derive(Default)]
pub struct Outline {
    nodes: Vec<Node>,
    places: HashMap<Id, usize>,
}

impl Outline {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn place_of(&self, id: Id) -> Option<usize> {
        self.places.get(&id).copied()
    }

    /// Adds or updates a step's node, and gives its place unless nothing has changed.
    pub fn add(&mut self, step: &Step) -> Option<usize> {
        let (node, place) = (Node::from(step), *self.places.entry(step.id).or_insert(self.nodes.len()));
        match self.nodes.get_mut(place) {
            Some(known) if *known == node => return None,
            Some(known) => *known = node,
            None => self.nodes.push(node),
        }
        Some(place)
    }

    fn parents(&self, place: usize) -> impl Iterator<Item = usize> {
        self.nodes[place].parents.iter().filter_map(|id| self.place_of(*id))
    }

    fn first_parent(&self, place: usize) -> Option<usize> {
        self.place_of(*self.nodes[place].parents.first()?)
    }

    pub fn root_of(&self, place: usize) -> usize {
        std::iter::successors(Some(place), |place| self.first_parent(*place)).last().unwrap_or(place)
    }

    fn reached_from(&self, tips: impl Iterator<Item = usize>) -> Vec<bool> {
        let (mut due, mut is_reached) = (Vec::from_iter(tips), vec![false; self.nodes.len()]);
        while let Some(place) = due.pop() {
            if !std::mem::replace(&mut is_reached[place], true) {
                due.extend(self.parents(place));
            }
        }
        is_reached
    }

    /// Oldest first. The steps of a discarded branch are left out unless they lead to a note, such as a reward, or to
    /// `wanted`.
    pub fn rows(&self, branches: &[Branch], with_discarded: bool, wanted: Option<Id>) -> Vec<Row> {
        let is_live = self.reached_from(branches.iter().filter_map(|branch| self.place_of(branch.id)));
        let names = HashSet::<_>::from_iter(branches.iter().map(|branch| &branch.name));
        let is_shown = self.reached_from((0..self.nodes.len()).filter(|place| {
            let node = &self.nodes[*place];
            with_discarded
                || is_live[*place]
                || node.notes > 0
                || names.contains(&node.branch)
                || Some(node.id) == wanted
        }));
        let mut shown = Vec::from_iter((0..self.nodes.len()).filter(|place| is_shown[*place]));
        shown.sort_by_key(|place| (self.nodes[*place].step, self.nodes[*place].time));
        let (mut roots, mut children, mut sizes) =
            (Vec::new(), vec![Vec::new(); self.nodes.len()], vec![1; self.nodes.len()]);
        for &place in shown.iter().rev() {
            match self.first_parent(place) {
                Some(parent) => {
                    children[parent].push(place);
                    sizes[parent] += sizes[place];
                }
                None => roots.push(place),
            }
        }

        // Both lists are newest first, so the stack gives the oldest first.
        let (mut rows, mut due) = (Vec::new(), Vec::from_iter(roots.into_iter().map(|root| (root, 0, false))));
        while let Some((node, lane, starts_lane)) = due.pop() {
            rows.push(Row { node, lane, starts_lane, is_abandoned: !is_live[node] });
            let claim = |child: &usize| {
                let is_own = self.nodes[*child].branch == self.nodes[node].branch;
                (
                    if lane >= CROWDED_LANE { sizes[*child] } else { 0 },
                    is_own && is_live[*child],
                    is_live[*child],
                    is_own,
                )
            };
            let Some(heir) = children[node].iter().copied().rev().max_by_key(claim) else { continue };
            due.push((heir, lane, false));
            due.extend(children[node].iter().filter(|child| **child != heir).map(|child| (*child, lane + 1, true)));
        }
        rows
    }
}
