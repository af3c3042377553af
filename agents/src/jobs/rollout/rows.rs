//! A tree of runs as lines of training data.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use coppice_runtime::Id;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::trail::{Provenance, Sequence, TokenTrace};
use super::tree::{Family, Run, trail_of};
use super::{RolledOut, Rollout, advantages, trail};
use crate::jobs::check::Score;
use crate::jobs::episode::Ending;
use crate::jobs::job::Job;
use crate::jobs::task::Task;

/// What the rows of one run have in common.
#[derive(Serialize)]
struct Heading<'a> {
    task: &'a str,
    held_out: bool,
    tree: &'a str,
    root: usize,
    /// None for the root itself.
    sibling: Option<usize>,
    fork_turn: Option<usize>,
    rev: Id,
    reward: f64,
    parts: &'a BTreeMap<String, f64>,
    check: Checked<'a>,
    ending: &'a Ending,
    env: &'a BTreeMap<String, String>,
    metadata: &'a BTreeMap<String, Value>,
}

#[derive(Serialize)]
struct Checked<'a> {
    passed: bool,
    status: i32,
    timed_out: bool,
    output: &'a str,
    restored: &'a [String],
}

#[derive(Serialize)]
struct Credit {
    /// Counts from the root's first, which is 1.
    turn: usize,
    step: u64,
    advantage: f64,
    #[serde(flatten)]
    source: Provenance,
}

#[derive(Serialize)]
struct Placed<'a> {
    #[serde(flatten)]
    credit: &'a Credit,
    /// Its tokens among `completion_ids`.
    #[serde(skip_serializing_if = "Option::is_none")]
    span: Option<[usize; 2]>,
}

#[derive(Serialize)]
struct Tokens<'a> {
    prompt_ids: &'a [u32],
    completion_ids: &'a [u32],
    /// 1 for each token that the model made.
    env_mask: Vec<u8>,
    logprobs: &'a [f64],
    advantages: Vec<f64>,
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    heading: &'a Heading<'a>,
    turns: Vec<Placed<'a>>,
    #[serde(flatten)]
    tokens: Option<Tokens<'a>>,
}

/// `credits` are of the trail's turns.
fn with_tokens<'a>(heading: &'a Heading, trail: &'a TokenTrace, credits: &'a [Credit]) -> Vec<Row<'a>> {
    let mut spans = vec![Vec::new(); trail.sequences.len()];
    for (turn, credit) in trail.turns.iter().zip(credits) {
        turn.place.iter().for_each(|(sequence, span)| spans[*sequence].push((span.clone(), credit)));
    }
    let row = |(sequence, spans): (&'a Sequence, Vec<(Range<usize>, &'a Credit)>)| {
        let start = spans[0].0.start;
        let (prompt_ids, completion_ids) = sequence.ids.split_at(start);
        let (mut env_mask, mut advantages, mut turns) =
            (vec![0; completion_ids.len()], vec![0.0; completion_ids.len()], Vec::new());
        for (span, credit) in spans {
            let (first, end) = (span.start - start, span.end - start);
            env_mask[first..end].fill(1);
            advantages[first..end].fill(credit.advantage);
            turns.push(Placed { credit, span: Some([first, end]) });
        }
        Row {
            heading,
            turns,
            tokens: Some(Tokens {
                prompt_ids,
                completion_ids,
                env_mask,
                logprobs: &sequence.logprobs[start..],
                advantages,
            }),
        }
    };
    trail.sequences.iter().zip(spans).map(row).collect()
}

fn without_tokens<'a>(heading: &'a Heading, credits: &'a [Credit]) -> Row<'a> {
    Row { heading, turns: credits.iter().map(|credit| Placed { credit, span: None }).collect(), tokens: None }
}

/// A task's rows as JSON. They are added to the totals, in which the rewards are a sum so far.
pub fn of_tree(
    job: &Job,
    request: &Rollout,
    (task, name): (&Task, &str),
    tree: &[Family],
    done: &mut RolledOut,
) -> Result<Vec<Box<RawValue>>> {
    // Or a policy could escape a negative score by failing its check.
    let lowest =
        tree.iter().flat_map(|family| &family.runs).map(|(_, run)| run.score.reward).fold(f64::INFINITY, f64::min);
    let reward_of = |run: &Run| if run.score.status == 0 { run.score.reward } else { lowest };
    let rewards = Vec::from_iter(tree.iter().map(|family| family.runs.iter().map(|(_, run)| reward_of(run)).collect()));
    let mut all = Vec::new();
    for (family, advantages) in tree.iter().zip(advantages::of_tree(&rewards)) {
        let mut shared = 0;
        for ((sibling, run), after) in family.runs.iter().zip(advantages.after) {
            let (trail, reward) = (trail_of(job, run)?, reward_of(run));
            let is_shared = |turn: &trail::Turn| family.fork.is_none_or(|step| turn.answered_in <= step);
            let first = if sibling.is_some() { shared + 1 } else { 1 };
            if sibling.is_some() {
                (done.siblings, done.turns_saved) = (done.siblings + 1, done.turns_saved + shared);
            } else {
                shared = trail.turns.iter().filter(|turn| is_shared(turn)).count();
                (done.roots, done.mean_reward) = (done.roots + 1, done.mean_reward + reward);
            }
            match run.ending {
                Ending::Exited { status } => done.crashed += usize::from(status != 0),
                Ending::Stopped { .. } => done.stopped += 1,
            }
            let credit = |(number, turn): (_, &trail::Turn)| Credit {
                turn: number,
                step: turn.step,
                advantage: if is_shared(turn) { advantages.before } else { after },
                source: turn.source.clone(),
            };
            let credits: Vec<_> = (first..).zip(&trail.turns).map(credit).collect();
            let Score { parts, passed, status, timed_out, output, restored, .. } = &run.score;
            let heading = Heading {
                task: &task.name,
                held_out: task.held_out,
                tree: name,
                root: family.number,
                sibling: *sibling,
                fork_turn: family.fork.map(|_| shared + 1),
                rev: run.rev,
                reward,
                parts,
                check: Checked { passed: *passed, status: *status, timed_out: *timed_out, output, restored },
                ending: &run.ending,
                env: &task.env,
                metadata: &task.metadata,
            };
            let rows = match request.no_token_ids {
                false => with_tokens(&heading, &trail, &credits),
                true => vec![without_tokens(&heading, &credits)],
            };
            for row in &rows {
                all.push(serde_json::value::to_raw_value(row)?);
            }
            (done.rows, done.turns) = (done.rows + rows.len(), done.turns + credits.len());
            done.side_calls += trail.side_calls;
            done.runs_restored += usize::from(!restored.is_empty());
            done.turns_left_out +=
                trail.turns.iter().filter(|turn| turn.place.is_none() && !request.no_token_ids).count();
        }
    }
    Ok(all)
}
