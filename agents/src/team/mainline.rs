//! Merges and checks proposals one at a time, and lets workers try and fetch what others have.

use std::time::Duration;

use anyhow::{Result, bail};
use coppice_runtime::{Error, ErrorKind, Id, OnConflict, api};

use super::changes::Changes;
use super::log::Record;
use super::state::Verdict;
use super::{TeamContext, patiently};
use crate::common::calls::{branch_named, output_of};
use crate::common::excerpts::brief;
use crate::common::text::quoted;
use crate::jobs::check::{Score, Scratch};
use crate::jobs::job::Job;

const QUEUE_POLL_INTERVAL: Duration = Duration::from_millis(5);
const TRY_TIMEOUT_MS: u64 = 600_000;

fn paths<'a>(all: impl IntoIterator<Item = &'a String>) -> String {
    brief(&Vec::from_iter(all.into_iter().map(String::as_str)).join(", "), 1000)
}

/// The inner error is a conflict.
fn conflict_in<T>(outcome: Result<T, Error>) -> Result<Result<T, Error>> {
    match outcome {
        Err(error) if error.kind != ErrorKind::Conflict => Err(error.into()),
        outcome => Ok(outcome),
    }
}

impl TeamContext<'_> {
    /// Puts the branch `main` where the log has the main line.
    pub(super) fn show_main(&self) -> Result<()> {
        let (job, name, rev) = (self.job, self.job.branch("main"), self.state.lock().main());
        match branch_named(job.client, &name)? {
            Some(branch) if branch.id == rev => {}
            Some(_) => _ = job.client.call(&api::Rollback::new(name, rev.to_string()))?,
            None => {
                let mut fork = api::Fork::new(rev.to_string(), name);
                fork.paused = true;
                job.call(&fork)?;
            }
        }
        Ok(())
    }

    pub(super) fn merge_in_turn(&self) {
        let client = self.client_at(self.job, Default::default());
        let job = &self.job.with_client(&client);
        while !self.is_over() {
            let state = self.state.lock();
            let next = state
                .queue
                .front()
                .and_then(|id| Some((*id, state.proposals[id - 1].rev?, state.proposals[id - 1].author.clone())));
            drop(state);
            let Some((proposal, rev, author)) = next else {
                std::thread::sleep(QUEUE_POLL_INTERVAL);
                continue;
            };
            let (verdict, score) = match patiently(job, || self.judge(job, rev)) {
                Err(_) if self.is_over() => return,
                judged => judged.unwrap_or_else(|error| {
                    (Verdict::Returned { reason: format!("it could not be checked: {error:#}") }, None)
                }),
            };
            let news = match (&verdict, &score) {
                (Verdict::Returned { reason }, _) => {
                    format!("goes back to {author}: {}", brief(reason.lines().next().unwrap_or_default(), 200))
                }
                (_, Some(score)) if self.request.check.prints_reward => {
                    format!("of {author} is merged, for a reward of {}", score.reward)
                }
                _ => format!("of {author} is merged"),
            };
            if let Err(error) = self
                .write(Record::Decided { proposal, verdict, score })
                .and_then(|()| patiently(self.job, || self.show_main()))
            {
                return job.stop(format!("its main line cannot move: {error:#}"));
            }
            job.remark(format!("p{proposal} {news}"));
        }
    }

    /// The merge of some work into a fork of the main line. The error tells the worker of protected paths.
    fn guarded_merge(&self, work: &Changes, branch: &str) -> Result<api::Merge, String> {
        let is_protected = |change: &&api::Change| {
            let path = change.exact_path();
            self.protected.iter().any(|kept| path.starts_with(kept) || kept.starts_with(path))
        };
        let protected = Vec::from_iter(work.shared.iter().filter(is_protected).map(|change| &change.path));
        if !protected.is_empty() {
            return Err(format!("it changes what is protected: {}", paths(protected)));
        }
        let mut merge = work.merge_into(branch, OnConflict::Refuse);
        // A new folder with nothing but ignored files is in no list of changes.
        merge.leave_out.extend(self.protected.iter().cloned().map(Into::into));
        Ok(merge)
    }

    /// Merges a proposal into a fork of the main line and checks it. There is a score only if the main line is to move.
    fn judge(&self, job: &Job, rev: Id) -> Result<(Verdict, Option<Score>)> {
        let returned = |reason: String| Ok((Verdict::Returned { reason }, None));
        let work = self.work_in(job, rev, false)?;
        let merge = match self.guarded_merge(&work, &job.branch("merge")) {
            Ok(merge) => merge,
            Err(reason) => return returned(reason),
        };
        let main = self.state.lock().main();
        let candidate = Scratch::fork(job, &api::Fork::new(main.to_string(), &merge.into))?;
        let merged = match conflict_in(job.client.call(&merge))? {
            Ok(merged) => merged,
            Err(conflict) if conflict.paths.is_empty() || conflict.hint.is_none() => return returned(conflict.message),
            Err(conflict) => {
                let advice = "`team sync --conflicts main` gives you its version of those; then make your change again";
                return returned(format!("it conflicts with the main line in {}. {advice}.", paths(&conflict.paths)));
            }
        };
        if let Some(refusal) = merged.refusal {
            return returned(format!("the {} refused it: {}", refusal.by, refusal.reason));
        }
        let Some(step) = merged.step.filter(|_| !merged.changes.is_empty() && !work.shared.is_empty()) else {
            let ignored = Vec::from_iter(work.left_out.iter().map(|path| path.display().to_string()));
            let ignored = (!ignored.is_empty()).then(|| format!(", apart from what is ignored: {}", paths(&ignored)));
            return returned(format!("it has nothing that the main line lacks{}", ignored.unwrap_or_default()));
        };
        let score = self.stage.judge.score(job, &candidate.name, &step)?;
        if score.status != 0 {
            let (status, restored) = (score.status, score.remark_on_restored());
            return returned(format!("with it, the check ends with status {status}{restored}:\n{}", score.output));
        }
        let before = self.state.lock().score.clone();
        if before.status == 0 && score.reward < before.reward {
            return returned(format!(
                "with it, the reward falls from {} to {}:\n{}",
                before.reward, score.reward, score.output
            ));
        }
        job.note_step(step.id, None);
        Ok((
            Verdict::Merged { rev: step.id, files: merged.changes.into_iter().map(|change| change.path).collect() },
            Some(score),
        ))
    }

    /// Runs a command, or else the check, in a throwaway fork. Gives words for the worker.
    pub(super) fn try_out(&self, job: &Job, rev: Id, command: Option<String>) -> Result<String> {
        let name = job.branch(format!("try-{:08x}", fastrand::u32(..)));
        let Some(command) = command else {
            // In a fork of the main line, where no process of a worker's can see the check's files.
            let is_on_line = self.state.lock().on_line.contains(&rev);
            let (start, merge) = if is_on_line {
                (rev, None)
            } else {
                let merge = self.guarded_merge(&self.work_in(job, rev, false)?, &name).map_err(anyhow::Error::msg)?;
                (self.state.lock().main(), Some(merge))
            };
            job.bring(start)?;
            let fork = Scratch::fork(job, &api::Fork::new(start.to_string(), &name))?;
            let merged = merge.map(|merge| job.client.call(&merge)).transpose()?;
            let step = merged.and_then(|merged| merged.step).map_or_else(|| job.tip(&fork.name), Ok)?;
            let score = self.stage.judge.score(job, &name, &step)?;
            let (Score { status, reward, output, .. }, restored) = (&score, score.remark_on_restored());
            return Ok(format!("{output}\n(the check ended with status {status}, and a reward of {reward}){restored}"));
        };
        job.bring(rev)?;
        let (step, mut fork) = (job.tip(&rev.to_string())?, api::Fork::new(rev.to_string(), &name));
        // A recorded agent in it is paused, and asks no model.
        (fork.files_only, fork.paused) = (!step.complete, step.complete && step.commit.agent.is_some());
        let (_fork, mut exec) = (
            Scratch::fork(job, &fork)?,
            api::Exec::new(&name, self.stage.in_dir(&format!("eval {}", quoted(&command)))),
        );
        exec.timeout_ms = Some(TRY_TIMEOUT_MS);
        let (executed, output) = output_of(job.client, &exec)?;
        if let Some(refusal) = executed.refusal {
            bail!("the {} refused it: {}", refusal.by, refusal.reason);
        }
        Ok(format!(
            "$ {command}\n{}\n(status {}, at {})",
            String::from_utf8_lossy(&output).trim_end(),
            executed.status,
            rev.short()
        ))
    }

    /// Merges the main line, or a peer's work, into a worker's branch. Gives words for the worker.
    pub(super) fn fetch(
        &self,
        job: &Job,
        branch: &str,
        (peer, on_conflict): (Option<Id>, OnConflict),
    ) -> Result<String> {
        // A worker that took one merge alone would pass for having those before it, and its next proposal would undo them.
        let peer = peer.filter(|rev| !self.state.lock().on_line.contains(rev));
        let (what, changes) = match peer {
            Some(rev) => ("That work", self.work_in(job, rev, false)?),
            None => {
                let (base, main) = (self.base_of(job, branch)?, self.state.lock().main());
                job.bring(main)?;
                ("The main line", Changes::between(job, base, main, false)?)
            }
        };
        Ok(match conflict_in(job.client.call(&changes.merge_into(branch, on_conflict)))? {
            Err(conflict) if conflict.paths.is_empty() || conflict.hint.is_none() => conflict.message,
            Err(conflict) => format!(
                "{what} conflicts with your files in {}, so nothing changed. `team cat` shows its version, and --conflicts main or mine settles them.",
                paths(&conflict.paths)
            ),
            Ok(api::Merged { refusal: Some(refusal), .. }) => {
                format!("The {} refused the merge: {}", refusal.by, refusal.reason)
            }
            Ok(merged) if merged.changes.is_empty() => format!("{what} changes none of your files."),
            Ok(merged) => {
                format!("{what} is merged into your files: {}", paths(merged.changes.iter().map(|change| &change.path)))
            }
        })
    }
}
