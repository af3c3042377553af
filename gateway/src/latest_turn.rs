//! The part of a request that follows the model's last turn, which is where a user's prompt would be.

use coppice_protocols::conversation::{Message, Part};
use coppice_protocols::layout::mentions;

use crate::gateway::Gateway;

pub struct LatestTurn {
    /// The texts that are no tool's result, in their order.
    pub texts: Vec<String>,
    pub has_results: bool,
    pub has_tools: bool,
    /// Whether the model has had a turn before.
    pub follows_answer: bool,
}

impl Gateway {
    /// The latest turn of the oldest request that has no step yet.
    pub fn latest_turn(&self) -> Option<LatestTurn> {
        let exchange = self.exchanges().filter(|each| each.awaits_step).min_by_key(|each| each.call)?;
        let request = exchange.request.layout().filter(|_| !exchange.is_asked_again)?;
        let parsed = request.messages.iter().rev().map(|raw| Message::parse(request.codec(), raw));
        let latest = Vec::from_iter(parsed.take_while(|message| !message.is_the_models()));
        let mut turn = LatestTurn {
            texts: Vec::new(),
            has_results: false,
            has_tools: mentions(request.body, "tools"),
            follows_answer: latest.len() < request.messages.len(),
        };
        for part in latest.into_iter().rev().filter(|message| !message.is_instruction()).flat_map(|it| it.parts) {
            match part {
                Part::Text(text) => turn.texts.push(text),
                _ => turn.has_results = true,
            }
        }
        Some(turn)
    }
}
