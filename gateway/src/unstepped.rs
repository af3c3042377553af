//! What a user who wasn't following a run has to be told about its gateway.

use coppice_trace::Event;

use crate::request::title;
use crate::route::may_ask_a_model;

/// Warnings about a run that has ended: that it talked to a model and got no steps, and the last refusal after its
/// last step. `events` are its history's, newest first, and are read only as far back as that step.
pub fn closing_warnings(events: impl Iterator<Item = Event>) -> Vec<String> {
    let (mut refusal, mut unstepped) = (None, None);
    for event in events {
        let response = match &event {
            Event::ModelRequest(_) => {
                unstepped = None;
                break;
            }
            Event::AgentStarted { .. } => break,
            Event::ModelResponse(answer) => &answer.response,
            Event::ApiCall { method, path, response, .. } => {
                if response.refusal().is_none() && may_ask_a_model(method, path) {
                    unstepped = Some(no_steps_warning(&title(method, path)));
                }
                response
            }
            _ => continue,
        };
        refusal =
            refusal.or(response.refusal().map(|reason| format!("a request of the agent's was refused: {reason}")));
    }
    unstepped.into_iter().chain(refusal).collect()
}

pub(crate) fn no_steps_warning(title: &str) -> String {
    format!(
        "the agent's {title} is in no protocol that coppice reads, so such requests get no steps, and can't be forked"
    )
}
