//! What the meta-agents found.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use coppice_agents::{
    Bisected, Cost, Ending, Evolved, Explored, Optimized, RolledOut, Score, Standing, StoredJob, Strategy, Supervised,
    Variant, Vetted,
};
use coppice_runtime::{Action, Event, Revision};
use indicatif::HumanCount;

use super::runs::{brief, tokens};
use super::style::{BAD, GOOD, HEADING};
use super::{Out, counted, history, one_line};

const SHOWN_LINES: usize = 10;

pub fn action(action: &Action, shorten: fn(&str) -> String) -> String {
    match action {
        Action::Nothing { reason } if !reason.is_empty() => format!("does nothing: {}", shorten(reason)),
        Action::Say { text } => format!("says: {}", shorten(text)),
        Action::HandOff { from, .. } => format!("starts it again from {}", from.short()),
        Action::Discard { step, reason } => format!("rolls it back to step {step}: {}", shorten(reason)),
        Action::Blame { check } => format!("finds that this check first fails here: {}", shorten(check)),
        _ => "does nothing".to_owned(),
    }
}

fn ending(ending: &Ending) -> String {
    match ending {
        Ending::Exited { status, .. } => format!("exited with status {status}"),
        Ending::Stopped { reason, .. } => reason.clone(),
        _ => "ended".to_owned(),
    }
}

fn time(milliseconds: u64) -> String {
    format!("{:.1?}", Duration::from_millis(milliseconds))
}

pub(super) fn reward(reward: f64) -> String {
    ((reward * 1e3).round() / 1e3).to_string()
}

/// A reward's parts in brackets, to be written after it.
pub(super) fn parts(parts: &BTreeMap<String, f64>) -> String {
    let all = Vec::from_iter(parts.iter().map(|(name, value)| format!("{} {}", one_line(name), reward(*value))));
    if all.is_empty() { String::new() } else { format!(" ({})", all.join(", ")) }
}

pub fn retries(out: &mut Out, job: &Standing) -> io::Result<()> {
    if job.retried_runs + job.retried_checks > 0 {
        let (runs, checks) = (counted(job.retried_runs, "run"), counted(job.retried_checks, "check"));
        writeln!(out, "{} retried {runs} and {checks}", job.name)?;
    }
    Ok(())
}

fn spent(out: &mut Out, job: &Standing) -> io::Result<()> {
    let Cost { calls, usage, .. } = &job.cost;
    writeln!(out, "{} made {}: {}", job.name, counted(*calls, "model call"), tokens(usage))?;
    retries(out, job)
}

fn check_output(out: &mut Out, score: &Score) -> io::Result<()> {
    let restored = (!score.restored.is_empty())
        .then(|| format!("(kept from the check, as protected: {})", brief(&score.restored.join(", "))));
    let remarks = score.timed_out.then_some("(it timed out)").into_iter().chain(restored.as_deref());
    let lines: Vec<_> = score.output.lines().chain(remarks).collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].iter().try_for_each(|line| writeln!(out, "    {line}"))
}

pub fn supervised(out: &mut Out, done: &Supervised) -> io::Result<()> {
    for (number, worker) in (1..).zip(&done.workers) {
        writeln!(out, "{} {}", worker.branch, worker.ending.as_ref().map_or("has no result".to_owned(), ending))?;
        for decision in
            done.decisions.iter().filter(|each| each.worker == number && !matches!(each.action, Action::Nothing { .. }))
        {
            writeln!(out, "    Round {}: the supervisor {}", decision.round, action(&decision.action, brief))?;
        }
    }
    match (&done.branch, &done.score) {
        (Some(branch), Some(score)) => {
            out.line(
                if score.passed { GOOD } else { BAD },
                format!("Merged as {branch}, with a reward of {}{}", reward(score.reward), parts(&score.parts)),
            )?;
            if !score.passed {
                check_output(out, score)?;
            }
        }
        (None, Some(score)) => {
            let (least, paths) = (reward(score.reward), one_line(&done.conflicts.join(", ")));
            out.line(BAD, format!("A reward of {least}, since these conflict: {paths}"))?
        }
        _ => {}
    }
    spent(out, &done.job)
}

fn strategy(Strategy { say, model, .. }: &Strategy) -> String {
    let hint = say.iter().filter(|text| !text.is_empty()).map(|text| format!("\"{}\"", brief(text)));
    Some(Vec::from_iter(model.iter().cloned().chain(hint)).join(" "))
        .filter(|text| !text.is_empty())
        .unwrap_or("as it was".to_owned())
}

pub fn explored(out: &mut Out, done: &Explored) -> io::Result<()> {
    let rows = done.trials.iter().map(|trial| {
        let remark = (!matches!(trial.ending, Ending::Exited { status: 0, .. }))
            .then(|| format!(" ({})", ending(&trial.ending)));
        [
            trial.branch.clone(),
            reward(trial.score.reward),
            trial.cost.calls.to_string(),
            HumanCount(trial.cost.usage.total_tokens()).to_string(),
            format!("{:.0}%", 100.0 * trial.cost.usage.hit_rate()),
            time(trial.time_ms),
            format!("{} +{} -{}", counted(trial.files_changed, "file"), trial.insertions, trial.deletions),
            strategy(&trial.strategy) + &remark.unwrap_or_default(),
        ]
    });
    out.table(["BRANCH", "REWARD", "CALLS", "TOKENS", "CACHED", "TIME", "DIFF", "STRATEGY"], rows)?;
    if done.strategies.iter().any(|summary| summary.samples > 1) {
        let rows = done.strategies.iter().map(|it| {
            let (deviation, range) = (it.deviation.map_or("-".to_owned(), reward), [it.min, it.max].map(reward));
            [reward(it.mean), deviation, range.join(" to "), it.samples.to_string(), strategy(&it.strategy)]
        });
        writeln!(out)?;
        out.table(["MEAN", "DEVIATION", "RANGE", "SAMPLES", "STRATEGY"], rows)?;
    }
    retries(out, &done.job)
}

pub fn bisected(
    out: &mut Out,
    rev: &str,
    Bisected { first_bad, last_good, probes, job, .. }: &Bisected,
) -> io::Result<()> {
    let (step, checks) = (first_bad.commit.step, counted(probes.len(), "check"));
    let place = if last_good + 1 == step {
        format!("at step {step}")
    } else {
        format!("in one of the steps {} to {step}", last_good + 1)
    };
    out.line(HEADING, format!("The check began to fail {place} ({checks})"))?;
    probes.iter().filter(|probe| probe.step == step).try_for_each(|probe| check_output(out, &probe.score))?;
    retries(out, job)?;
    writeln!(out)?;
    history::write_step(out, first_bad, brief)?;
    let is_answer = first_bad.commit.events.iter().any(|event| matches!(event, Event::ModelResponse(_)));
    let (name, advice) = (Revision::name_in(rev), if is_answer { " --say HINT" } else { "" });
    writeln!(out, "\nTo try again from before it: coppice fork {}@{last_good} NAME{advice}", one_line(name))
}

fn variants(out: &mut Out, variants: &[Variant]) -> io::Result<()> {
    let row = |variant: &Variant| {
        let [development, held_out] =
            [variant.mean_reward, variant.held_out_reward].map(|mean| mean.map_or("-".to_owned(), reward));
        let verdict = variant.rejection.as_ref().map(|rejection| format!(" (rejected: {rejection})"));
        let edit = if variant.parent.is_none() { "as given".to_owned() } else { brief(&variant.reason) };
        let parent = variant.parent.map_or("-".to_owned(), |parent| parent.to_string());
        [variant.number.to_string(), parent, development, held_out, edit + &verdict.unwrap_or_default()]
    };
    out.table(["VARIANT", "PARENT", "DEVELOPMENT", "HELD OUT", "EDIT"], variants.iter().map(row))
}

/// `whose` starts a sentence about the harness.
pub fn evolved(out: &mut Out, whose: &str, done: &Evolved) -> io::Result<()> {
    variants(out, &done.variants)?;
    if let Some((finalist, chance)) = done.finalist.zip(done.p_value) {
        let count =
            |order| done.pairs.iter().filter(|pair| pair.rewards[1].total_cmp(&pair.rewards[0]) == order).count();
        let (won, lost, pairs) =
            (count(Ordering::Greater), count(Ordering::Less), counted(done.pairs.len(), "held-out pair"));
        let verdict = if done.is_gain { "a real gain" } else { "no real gain" };
        out.line(
            HEADING,
            format!("\nOf {pairs}, variant {finalist} won {won} and lost {lost}: {verdict} (p = {chance:.4})"),
        )?;
        super::changes::unified(out, &done.diff)?;
    }
    match done.refinement {
        Some(id) => writeln!(out, "\n{whose} has changed by refinement {id}"),
        None => writeln!(out, "\n{whose} is as it was"),
    }?;
    spent(out, &done.job)
}

pub fn optimized(out: &mut Out, done: &Optimized) -> io::Result<()> {
    variants(out, &done.variants)?;
    if done.winner > 0 {
        out.line(HEADING, format!("\nThe best is variant {}:", done.winner))?;
        write!(out, "{}", done.diff.replace("\r\n", "\n"))?;
    }
    writeln!(out)?;
    if done.savings.full_calls > 0 {
        let saved = &done.savings;
        let (calls, full_calls, taken, full) =
            (counted(saved.calls, "model call"), saved.full_calls, time(saved.time_ms), time(saved.full_time_ms));
        writeln!(
            out,
            "Trying the edits took {calls} and {taken}; full reruns would take {full_calls} and about {full}"
        )?;
    }
    spent(out, &done.job)
}

/// On one line, and with each of a program's lines once.
fn verdict(fault: &str) -> String {
    let mut lines = Vec::from_iter(fault.lines());
    lines.dedup();
    lines.join("; ")
}

pub fn vetted(out: &mut Out, done: &Vetted) -> io::Result<()> {
    let shown = |score: Option<f64>| score.map_or("-".to_owned(), reward);
    let rows = done.tasks.iter().map(|it| {
        [
            it.task.clone(),
            shown(it.untouched),
            shown(it.solved),
            it.fault.as_deref().map_or("sound".to_owned(), verdict),
        ]
    });
    out.table(["TASK", "UNTOUCHED", "SOLVED", "VERDICT"], rows)?;
    let sound = done.tasks.iter().filter(|task| task.fault.is_none()).count();
    writeln!(out, "Sound: {sound} of {}", counted(done.tasks.len(), "task"))
}

pub fn rolled_out(out: &mut Out, done: &RolledOut) -> io::Result<()> {
    let Some(file) = &done.out else {
        writeln!(out, "No task has a result, so nothing was written")?;
        return retries(out, &done.job);
    };
    let (roots, siblings, mean) =
        (counted(done.roots, "root"), counted(done.siblings, "sibling"), reward(done.mean_reward));
    writeln!(out, "Wrote {} to {}", counted(done.rows, "row"), one_line(&file.to_string()))?;
    writeln!(out, "{roots} with a mean reward of {mean}, and {siblings}")?;
    if !done.tasks_left_out.is_empty() {
        let (count, names) = (counted(done.tasks_left_out.len(), "task"), done.tasks_left_out.join(", "));
        out.line(BAD, format!("Left out, with no result: {count} ({})", one_line(&names)))?;
    }
    if done.crashed + done.stopped > 0 {
        writeln!(out, "Of those, {} exited with an error, and {} reached a limit", done.crashed, done.stopped)?;
    }
    let restarted = HumanCount((done.turns + done.turns_saved) as u64);
    writeln!(
        out,
        "They took {}; with each sibling started from step 0, they would take {restarted}",
        counted(done.turns, "turn")
    )?;
    if done.runs_restored > 0 {
        let runs = counted(done.runs_restored, "run");
        writeln!(out, "Checked without their changes to protected paths, which a row's check.restored names: {runs}")?;
    }
    if done.side_calls > 0 {
        writeln!(out, "Not the policy's, and so in no row: {}", counted(done.side_calls, "side call"))?;
    }
    if done.turns_left_out > 0 {
        out.line(
            BAD,
            format!(
                "Left out, since the server didn't list all their tokens: {}",
                counted(done.turns_left_out, "turn")
            ),
        )?;
    }
    spent(out, &done.job)
}

pub fn list(out: &mut Out, jobs: &[StoredJob]) -> io::Result<()> {
    let row = |job: &StoredJob| {
        let state = if job.is_running {
            "running"
        } else if job.is_finished {
            "finished"
        } else {
            "unfinished"
        };
        let [calls, tokens] =
            [job.cost.calls, job.cost.usage.total_tokens()].map(|count| HumanCount(count).to_string());
        [job.name.clone(), job.kind.clone(), state.to_owned(), calls, tokens]
    };
    out.table(["JOB", "COMMAND", "STATE", "CALLS", "TOKENS"], jobs.iter().map(row))
}
