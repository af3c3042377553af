//! What a history has cost, and the events that say so.

use std::iter::Sum;

use coppice_runtime::Event;
use coppice_runtime::api::Step;
use coppice_runtime::model::{ModelResponse, Source, Usage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Cost {
    /// Those that a model answered.
    pub calls: u64,
    /// Those that a record answered.
    pub recalled_calls: u64,
    #[serde(flatten)]
    pub usage: Usage,
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            calls: a.calls + b.calls,
            recalled_calls: a.recalled_calls + b.recalled_calls,
            usage: [a.usage, b.usage].into_iter().sum(),
        })
    }
}

pub fn events(steps: &[Step]) -> impl DoubleEndedIterator<Item = &Event> {
    steps.iter().flat_map(|step| &step.commit.events).flat_map(Event::with_undone)
}

pub fn responses(steps: &[Step]) -> impl DoubleEndedIterator<Item = &ModelResponse> {
    events(steps).filter_map(|event| if let Event::ModelResponse(response) = event { Some(response) } else { None })
}

impl Cost {
    /// The cost of one call that a model answered.
    pub(crate) fn of_call(usage: Usage) -> Self {
        Self { calls: 1, recalled_calls: 0, usage }
    }

    /// What models have answered since an earlier total. Recalled calls are left out.
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        let calls = self.calls.saturating_sub(earlier.calls);
        Self { calls, recalled_calls: 0, usage: self.usage.since(&earlier.usage) }
    }

    pub(crate) fn of(steps: &[Step]) -> Self {
        let cost = |answer: &ModelResponse| {
            let count = |source| u64::from(answer.source == source && answer.response.is_success());
            Self {
                calls: count(Source::Upstream),
                recalled_calls: count(Source::Replayed),
                usage: answer.usage.unwrap_or_default(),
            }
        };
        let of_session = steps.iter().flat_map(|step| &step.commit.events).filter(|event| event.is_of_session());
        let of_session = of_session.filter_map(Event::usage).map(Self::of_call);
        responses(steps).map(cost).chain(of_session).sum()
    }
}
