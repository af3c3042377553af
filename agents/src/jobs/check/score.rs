//! What a check says of some work.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Check;
use crate::common::excerpts::brief;

const MAX_PARTS: usize = 256;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Score {
    pub reward: f64,
    /// The named numbers that the check printed beside the reward.
    #[serde(default)]
    pub parts: BTreeMap<String, f64>,
    pub passed: bool,
    pub timed_out: bool,
    /// The command's, or 125 if the work kept it from judging.
    #[serde(default)]
    pub status: i32,
    /// The end of what the check printed.
    pub output: String,
    /// The protected paths that the work had changed, and that the check got as they were at the start.
    #[serde(default)]
    pub restored: Vec<String>,
}

impl Score {
    /// Completes a sentence about the check.
    pub(crate) fn ending(&self) -> String {
        let ending = if self.timed_out { "timed out".to_owned() } else { format!("ended with status {}", self.status) };
        let last_line = self.output.lines().next_back().map(|line| format!(", after {:?}", brief(line, 300)));
        ending + &last_line.unwrap_or_default() + &self.remark_on_restored()
    }

    pub(crate) fn remark_on_restored(&self) -> String {
        if self.restored.is_empty() {
            return String::new();
        }
        format!(" (it got none of the changes to {}, which are protected)", brief(&self.restored.join(", "), 300))
    }
}

impl Check {
    /// The reward of work on which it fails.
    pub fn least_reward(&self) -> f64 {
        self.range.map_or(0.0, |[low, _]| low)
    }

    pub(super) fn full_reward(&self) -> f64 {
        self.range.map_or(self.pass_at.unwrap_or(1.0).max(1.0), |[_, high]| high)
    }

    pub(super) fn passing_reward(&self) -> f64 {
        self.pass_at.unwrap_or(self.full_reward())
    }

    /// What is wrong with its range.
    pub(super) fn fault_in_range(&self) -> Option<String> {
        let [low, high] = self.range?;
        Some(match self.pass_at {
            _ if !self.prints_reward => "only a score has a range, and a check's reward is 0 or 1".to_owned(),
            _ if !(low.is_finite() && high.is_finite() && low < high) => {
                format!("the score's range, {low} to {high}, doesn't go from a number to a higher one")
            }
            Some(least) if !(low..=high).contains(&least) => {
                format!("the reward that passes, {least}, is outside the score's range of {low} to {high}")
            }
            _ => return None,
        })
    }

    /// The reward and its parts, from the last line that it has printed: a number, or a JSON object with a `reward`.
    pub(super) fn read(&self, line: &str) -> Result<(f64, BTreeMap<String, f64>)> {
        let fields = serde_json::from_str::<BTreeMap<String, Value>>(line).into_iter().flatten();
        let number = |value: Value| value.as_f64().or(value.as_bool().map(f64::from));
        let mut parts = BTreeMap::from_iter(fields.filter_map(|(name, value)| Some((name, number(value)?))));
        let reward = parts.remove("reward").or(line.parse().ok()).filter(|reward| reward.is_finite());
        let reward = reward.with_context(|| {
            format!("the check's last line is no number, and no JSON object with a \"reward\": {:?}", brief(line, 200))
        })?;
        ensure!(parts.len() <= MAX_PARTS, "the check printed more than {MAX_PARTS} parts");
        if let Some([low, high]) = self.range {
            ensure!((low..=high).contains(&reward), "the check printed {reward}, outside its range of {low} to {high}");
        }
        Ok((reward, parts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_is_a_number_or_an_object_and_lies_in_its_range() {
        let check = Check { range: Some([-1.0, 2.0]), ..Check::default() };
        assert_eq!(check.read("-1").unwrap(), (-1.0, BTreeMap::new()));
        let parts = BTreeMap::from([("built".to_owned(), 1.0), ("tests".to_owned(), 7.0)]);
        assert_eq!(check.read(r#"{"reward": 0.5, "tests": 7, "built": true, "log": "x"}"#).unwrap(), (0.5, parts));
        for line in ["2.1", "-2", "nan", "inf", "", r#"{"tests": 1}"#, r#"{"reward": "1"}"#, r#"{"reward": 3}"#] {
            assert!(check.read(line).is_err(), "{line}");
        }
    }
}
