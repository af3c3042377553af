//! Tells the policy's turns from an agent's other model calls, such as for a title or a commit's message.

use std::collections::{BTreeMap, BTreeSet};

use coppice_runtime::Id;
use coppice_runtime::model::ModelCall;
use serde::{Deserialize, Serialize};

/// What the policy's calls have in common. A root's calls decide that, and its siblings go by it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Policy {
    /// As it is named to the server.
    model: Option<String>,
    has_tools: bool,
    /// For an agent without tools that mostly holds conversations: their openings. A call that stands alone is a side call.
    conversations: Option<BTreeSet<Id>>,
}

fn conversations(calls: &[ModelCall]) -> BTreeSet<Id> {
    calls.iter().filter(|call| call.follows_a_turn).filter_map(|call| call.opening).collect()
}

impl Policy {
    /// `named` is the model that the user has asked for.
    pub fn of(calls: &[ModelCall], named: Option<&str>) -> Self {
        let (has_tools, held) = (calls.iter().any(|call| call.has_tools), conversations(calls));
        let conversing = calls.iter().filter(|call| call.opening.is_some_and(|it| held.contains(&it))).count();
        let conversations = (!has_tools && 2 * conversing > calls.len()).then_some(held);
        Self { model: None, has_tools, conversations }.with_model(calls, named)
    }

    /// For an agent that makes no side call to the policy's model.
    pub fn of_every_call(calls: &[ModelCall], named: Option<&str>) -> Self {
        Self::default().with_model(calls, named)
    }

    /// Takes the model that is named, or else the one that is asked most.
    fn with_model(self, calls: &[ModelCall], named: Option<&str>) -> Self {
        let mut weights = BTreeMap::<_, (bool, usize, u64)>::new();
        for call in calls.iter().filter(|call| self.fits(call)) {
            let (is_named, count, tokens) = weights.entry(&call.model).or_default();
            *is_named = named.is_some() && call.model.as_deref() == named;
            *count += 1;
            *tokens += call.response.as_ref().and_then(|it| it.usage).map_or(0, |usage| usage.total_tokens());
        }
        let model = weights.into_iter().max_by_key(|(_, weight)| *weight).and_then(|(model, _)| model.clone());
        Self { model, ..self }
    }

    /// Whether a run's turns have any that nothing tells from a side call.
    pub fn may_have_side_calls(turns: &[ModelCall]) -> bool {
        let held = conversations(turns);
        let stands_alone = |call: &ModelCall| !call.has_tools && call.opening.is_some_and(|it| !held.contains(&it));
        turns.iter().any(stands_alone) && turns.iter().any(|call| call.opening != turns[0].opening)
    }

    fn fits(&self, call: &ModelCall) -> bool {
        let is_held = |held: &BTreeSet<Id>| call.opening.is_some_and(|opening| held.contains(&opening));
        call.has_tools >= self.has_tools && self.conversations.as_ref().is_none_or(is_held)
    }

    /// Keeps those of a run's calls that are its turns. The user may have named another model since it was first asked.
    pub fn keep_turns(&self, calls: &mut Vec<ModelCall>, named: Option<&str>) {
        let mut wider = self.clone();
        wider.conversations.iter_mut().for_each(|held| held.extend(conversations(calls)));
        let is_its_model =
            |call: &ModelCall| call.model == self.model || named.is_some() && call.model.as_deref() == named;
        calls.retain(|call| wider.fits(call) && is_its_model(call));
    }
}

#[cfg(test)]
mod tests {
    use coppice_runtime::model::Protocol;

    use super::*;

    /// Each word is a call: its model, its opening, and then `t` for tools and `+` for an earlier turn.
    fn turns(calls: &str, named: Option<&str>) -> String {
        let words = Vec::from_iter(calls.split(' '));
        let call = |(step, word): (u64, &&str)| {
            let mut call = ModelCall::unanswered(step, Protocol::Chat, Some(word[..1].to_owned()), Vec::new());
            (call.has_tools, call.follows_a_turn) = (word.contains('t'), word.contains('+'));
            call.opening = Some(Id::of(&word.as_bytes()[1..2]));
            call
        };
        let mut calls = Vec::from_iter((0..).zip(&words).map(call));
        Policy::of(&calls, named).keep_turns(&mut calls, named);
        let doubt = Policy::may_have_side_calls(&calls).then_some("?");
        Vec::from_iter(calls.iter().map(|call| words[call.step as usize]).chain(doubt)).join(" ")
    }

    #[test]
    fn a_side_call_is_no_turn() {
        assert_eq!(turns("H1 P2t P2t+ P3 H4 H5", None), "P2t P2t+");
        assert_eq!(turns("P1t H2t H2t+ H2t+ P1t+", Some("P")), "P1t P1t+");
        assert_eq!(turns("P1 P2 P2+ P2+ P3", None), "P2 P2+ P2+");
        assert_eq!(turns("P1 P2 H3", None), "P1 P2 ?");
        assert_eq!(turns("H1 P2", Some("P")), "P2");
    }

    #[test]
    fn an_agent_that_builds_each_prompt_anew_keeps_all_its_turns() {
        assert_eq!(turns("P1 P2 P2 P3 P3+", None), "P1 P2 P2 P3 P3+ ?");
    }
}
