use crate::Event;
use crate::effect::{Effect, Reversibility, Verdict};

/// The verdict that stands.
#[derive(Clone, Debug)]
pub struct Decision {
    /// `gate`, `review`, `policy`, `profile`, `network`, `resolver`, or a handler's name. Empty if the effect is allowed.
    pub by: String,
    pub verdict: Verdict,
}

impl Decision {
    /// Who refuses a connection that an agent makes by itself, and works without.
    pub const BY_PROFILE: &str = "profile";

    pub fn refusal(by: &str, reason: String) -> Self {
        Self { by: by.to_owned(), verdict: Verdict::Refuse { reason } }
    }

    /// Its record, unless the effect is allowed.
    pub fn event(&self, effect: Effect) -> Option<Event> {
        let by = self.by.clone();
        match self.verdict.clone() {
            Verdict::Allow { .. } => None,
            Verdict::Refuse { reason } => Some(Event::Refused { effect, by, reason }),
            Verdict::Answer { answer } => Some(Event::Answered { effect, by, answer }),
        }
    }

    pub fn mark(&self) -> Option<Reversibility> {
        if let Verdict::Allow { mark } = &self.verdict { mark.clone() } else { None }
    }
}
