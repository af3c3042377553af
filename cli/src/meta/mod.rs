//! Turns each meta-agent's command into its request, and its result into output.

mod arguments;
pub mod interruption;
mod perform;
mod team;

use std::sync::Mutex;
use std::sync::atomic::Ordering;

use anyhow::Result;
pub use arguments::MetaCommand;
use arguments::absolute;
use coppice_agents::{self as agents, Listener, News, Standing, Strategy};
use coppice_runtime::api::Update;
use coppice_runtime::{Client, Error};

use crate::implied;
use crate::options::milliseconds;
use crate::output::{failure_if, print, save_or_print};
use crate::render::{jobs, printable, printable_json};
use crate::updates::Updates;

/// Shows a job's news while it is at work.
fn showing<T>(work: impl FnOnce(Listener) -> Result<T, Error>) -> Result<T, Error> {
    let updates = Mutex::new(Updates::default());
    let outcome = work(&|news| {
        let update = match news {
            News::Progress { task, done, total, .. } => Update::Progress { task, done, total },
            News::Remark { message, .. } => Update::Stderr { data: (printable(&message) + "\n").into() },
            News::Warning { message, .. } => Update::Warning { message },
            _ => return,
        };
        updates.lock().into_iter().for_each(|mut updates| _ = updates.show(update.clone()));
    });
    updates.into_inner().into_iter().for_each(|mut updates| updates.clear());
    outcome
}

fn status_of(job: &Standing) -> Result<u8> {
    let failures = job.failures.first().map(|first| match job.failures.len() - 1 {
        0 => format!("{} has no result: {}", first.work, first.cause),
        more => format!("{} and {more} more have no result: {}", first.work, first.cause),
    });
    let causes = Vec::from_iter(job.stopped.clone().into_iter().chain(failures)).join("; ");
    let hint = "the same command does only what is left; after a change to the project, add --restart";
    failure_if(!job.is_finished(), format!("{} is unfinished: {causes}", job.name), Some(hint))
}

/// Whether a check says what passes. A `--score` without `--pass-at` doesn't.
fn has_target(check: &agents::Check) -> bool {
    !check.prints_reward || check.pass_at.is_some()
}

pub fn run(client: Client, command: MetaCommand) -> Result<u8> {
    let is_interrupted = interruption::flag()?;
    let flag = is_interrupted.clone();
    let client = &client.hanging_up_when(move || flag.load(Ordering::Relaxed));
    match command {
        MetaCommand::Supervise { workers, setup, interval, rounds, format, agent, meta, check, job } => {
            let mut request = agents::Supervise::default();
            (request.agent, request.meta, request.check, request.controls) =
                (agent.read()?, meta.into(), check.read()?, job.into());
            (request.dir, request.workers, request.setup) = (request.agent.sandbox.dir.clone(), workers, setup);
            (request.interval_ms, request.rounds) = (interval.map(milliseconds), rounds);
            let done = showing(|listener| agents::supervise(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::supervised(out, &done))?;
            status_of(&done.job)?;
            // A score with no target falls short only by earning nothing.
            let is_good = done.score.is_some_and(|it| {
                it.passed || !has_target(&request.check) && it.status == 0 && it.reward != request.check.least_reward()
            });
            let fault =
                if done.conflicts.is_empty() { "its check doesn't pass" } else { "its workers' files conflict" };
            failure_if(!is_good, format!("{} has ended, and {fault}", done.job.name), None)
        }
        MetaCommand::Explore { rev, say, model, samples, upstream, settings, format, check, job } => {
            let rev = implied::completed(client, rev)?;
            let or_none =
                |all: Vec<String>| if all.is_empty() { vec![None] } else { all.into_iter().map(Some).collect() };
            let (mut request, models) = (agents::Explore::default(), or_none(model));
            for say in or_none(say) {
                for model in &models {
                    let strategy = request.strategies.push_mut(Strategy::default());
                    (strategy.say, strategy.model, strategy.settings) = (say.clone(), model.clone(), settings.fields());
                }
            }
            (request.rev, request.samples, request.upstream) = (rev, samples, upstream.text());
            (request.check, request.controls) = (check.read()?, job.into());
            let done = showing(|listener| agents::explore(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::explored(out, &done))?;
            status_of(&done.job)
        }
        MetaCommand::Bisect { rev, good, format, check, job } => {
            let (mut request, rev) = (agents::Bisect::default(), implied::completed(client, rev)?);
            (request.rev, request.good, request.check, request.controls) = (rev, good, check.read()?, job.into());
            let done = showing(|listener| agents::bisect(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::bisected(out, &request.rev, &done))?;
            status_of(&done.job)
        }
        MetaCommand::Optimize { tasks, workflow, rounds, mask, full_reruns, out, format, agent, meta, job } => {
            let mut request = agents::Optimize::default();
            (request.tasks, request.workflow) = (agents::Tasks::File(absolute(tasks)?), absolute(workflow)?);
            (request.rounds, request.masks, request.full_reruns, request.out) =
                (rounds, mask, full_reruns, out.map(Into::into));
            (request.agent, request.meta, request.controls) = (agent.read()?, meta.into(), job.into());
            let done = showing(|listener| agents::optimize(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::optimized(out, &done))?;
            status_of(&done.job)
        }
        MetaCommand::Evolve {
            tasks,
            candidate,
            refinement,
            rounds,
            repeats,
            alpha,
            dry_run,
            format,
            setup,
            options,
            meta,
            job,
        } => {
            let mut request = agents::Evolve::default();
            (request.tasks, request.setup, request.sandbox) =
                (agents::Tasks::File(absolute(tasks)?), setup.read()?, options.create(String::new())?);
            let whose = match &request.setup.harness {
                Some(folder) => format!("The harness in {folder}"),
                None => format!("The harness of the project {}", std::env::current_dir()?.display()),
            };
            let whose = crate::render::one_line(&whose);
            let manner = if dry_run { "is on trial" } else { "is on trial, and a real gain changes it" };
            eprintln!("{whose} {manner}");
            request.setup.harness.get_or_insert(crate::session::harness_here(client.home())?.folder().into());
            let given = candidate.map(absolute).transpose()?.map(agents::Candidate::Folder);
            request.candidate = given.or(refinement.map(agents::Candidate::Refinement)).unwrap_or_default();
            (request.rounds, request.repeats, request.alpha, request.dry_run) = (rounds, repeats, alpha, dry_run);
            (request.meta, request.controls) = (meta.into(), job.into());
            let done = showing(|listener| agents::evolve(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::evolved(out, &whose, &done))?;
            status_of(&done.job)
        }
        MetaCommand::Rollout {
            tasks,
            roots,
            siblings,
            fork_at,
            seed,
            no_token_ids,
            no_side_calls,
            keep,
            weights,
            mix_weights,
            tree_header,
            out,
            format,
            agent,
            meta,
            check,
            job,
        } => {
            let mut request = agents::Rollout::default();
            (request.agent, request.meta, request.controls) = (agent.read()?, meta.into(), job.into());
            (request.tasks, request.roots, request.siblings) = (tasks.read(&request.agent, check)?, roots, siblings);
            (request.fork_at, request.seed, request.no_token_ids) = (fork_at.into(), seed, no_token_ids);
            (request.keep, request.out, request.agent.no_side_calls) = (keep, out.map(Into::into), no_side_calls);
            (request.weights, request.mix_weights, request.tree_header) = (weights, mix_weights, tree_header);
            let done = showing(|listener| agents::rollout(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::rolled_out(out, &done))?;
            status_of(&done.job)
        }
        MetaCommand::Vet { tasks, format, options, job } => {
            let mut request = agents::Vet::default();
            (request.tasks, request.sandbox, request.controls) =
                (agents::Tasks::File(absolute(tasks)?), options.create(String::new())?, job.into());
            let done = showing(|listener| agents::vet(client, &request, listener))?;
            print(format, &[&done], |out, _| jobs::vetted(out, &done))?;
            status_of(&done.job)?;
            let unsound = done.tasks.iter().filter(|task| task.fault.is_some()).count();
            failure_if(unsound > 0, format!("{unsound} of {} can't be trained on here", done.tasks.len()), None)
        }
        MetaCommand::Team(arguments) => team::run(client, *arguments),
        MetaCommand::Export { rev, out, json } => {
            let trajectory = agents::export(client, &implied::completed(client, rev)?)?;
            let text = printable_json(&if json { format!("{trajectory}\n") } else { format!("{trajectory:#}\n") });
            save_or_print(out.as_deref(), &text).map(|()| 0)
        }
        MetaCommand::Jobs { remove, format } if remove.is_empty() => {
            print(format, &agents::list_jobs(client)?, jobs::list)
        }
        MetaCommand::Jobs { remove, .. } => {
            Ok(remove.iter().try_for_each(|name| agents::remove_job(client, name)).map(|()| 0)?)
        }
        MetaCommand::Perform => perform::perform(client, is_interrupted).map(|()| 0),
    }
}
