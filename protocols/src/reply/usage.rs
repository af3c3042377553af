//! The tokens that a call took, by the server's count, and what it costs a budget.

use coppice_trace::model::Usage;
use serde::Deserialize;
use serde_json::Value;

use super::read::Reading;

/// For estimates, where the server gives no count.
const BYTES_PER_TOKEN: usize = 4;

fn estimate(bytes: usize) -> u64 {
    bytes.div_ceil(BYTES_PER_TOKEN) as u64
}

/// The first of these fields that is a count. Some servers write one as `12.0`, or in a string.
pub(crate) fn number(counts: &Value, paths: &[&str]) -> Option<u64> {
    let inexact = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|count| *count >= 0.0);
    let of = |value: &Value| value.as_u64().or_else(|| Some(inexact(value)? as u64));
    paths.iter().find_map(|path| of(counts.pointer(path)?))
}

/// Where a protocol's counts are, as JSON pointers. Servers that imitate a vendor mix up the names, so each has several.
pub(crate) struct Places {
    pub input: &'static [&'static str],
    pub cached: &'static [&'static str],
    pub cache_write: &'static [&'static str],
    pub output: &'static [&'static str],
    /// Whether the count of the input leaves out what was read from the cache or written to it.
    pub is_cache_apart: bool,
}

impl Places {
    pub const OPENAI: Self = Self {
        input: &["/prompt_tokens", "/input_tokens"],
        cached: &[
            "/cache_read_input_tokens",
            "/prompt_tokens_details/cached_tokens",
            "/input_tokens_details/cached_tokens",
            "/prompt_cache_hit_tokens",
        ],
        cache_write: &[
            "/cache_creation_input_tokens",
            "/prompt_tokens_details/cache_write_tokens",
            "/input_tokens_details/cache_write_tokens",
        ],
        output: &["/completion_tokens", "/output_tokens"],
        is_cache_apart: false,
    };

    /// `earlier` with each of these counts in the place of its own.
    pub fn read(&self, counts: &Value, earlier: Usage) -> Usage {
        let count = |paths, earlier| number(counts, paths).filter(|count| *count > 0).unwrap_or(earlier);
        let apart = |usage: &Usage| match self.is_cache_apart {
            true => usage.cached_tokens.saturating_add(usage.cache_write_tokens),
            false => 0,
        };
        let mut usage = earlier;
        usage.cached_tokens = count(self.cached, earlier.cached_tokens);
        usage.cache_write_tokens = count(self.cache_write, earlier.cache_write_tokens);
        usage.output_tokens = count(self.output, earlier.output_tokens);
        let input = count(self.input, earlier.input_tokens.saturating_sub(apart(&earlier)));
        usage.input_tokens = input.saturating_add(apart(&usage));
        usage
    }
}

impl Reading {
    pub(crate) fn count(&mut self, places: &Places, counts: &Value) {
        if counts.is_object() {
            self.usage = Some(places.read(counts, self.usage.unwrap_or_default()));
            self.stated_total = self.stated_total.max(number(counts, &["/total_tokens"]).unwrap_or(0));
        }
    }

    /// What it costs a budget. What the server didn't count, or had yet to, is estimated.
    pub fn cost(&self, request_bytes: usize) -> u64 {
        let Usage { input_tokens, output_tokens, .. } = self.usage.unwrap_or_default();
        let input = if input_tokens > 0 { input_tokens } else { estimate(request_bytes) };
        let is_counted = self.is_whole && output_tokens > 0;
        let output = if is_counted { output_tokens } else { output_tokens.max(estimate(self.written_bytes)) };
        input.saturating_add(output).max(self.stated_total)
    }
}

/// What a call for embeddings or the like costs a budget.
pub fn cost_of_scores(request_bytes: usize, response: &[u8]) -> u64 {
    #[derive(Deserialize)]
    struct Counted {
        usage: Value,
    }
    let counts = serde_json::from_slice(response).map(|Counted { usage }| usage).unwrap_or_default();
    number(&counts, &["/total_tokens", "/prompt_tokens"]).filter(|count| *count > 0).unwrap_or(estimate(request_bytes))
}
