//! How much of the prefix that forks share comes from a real server's cache, by its own count.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_runtime::api;
use coppice_runtime::model::{Order, Usage};

use crate::gateway::agent;
use crate::llama::{self, Server};
use crate::results::{Bench, timed};
use crate::subject::{Subject, make_project};

const STEP: u64 = 3;

/// The usage of the answer to the request at which the forks start.
fn usage(subject: &Subject, branch: &str) -> Result<Usage> {
    let steps = subject.client.call(&api::Log::new(branch))?;
    Ok(steps[STEP as usize + 1].tokens.context("the server counted no tokens")?.usage)
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    let model = match llama::model() {
        Ok(model) => model,
        Err(reason) => return bench.note(format!("The prompt cache was not measured: {reason}.")),
    };
    let mut recording = None;
    for count in [1, 4, 8] {
        let (mut hits, mut round) = (Vec::new(), 0);
        bench.row(&format!("llama-server/{count} forks with a hint, to their ends"), 10, || {
            if recording.is_none() {
                let (server, project) = (Server::start(&model, &[])?, make_project(scratch, 50)?);
                let subject = Subject::start(scratch, &project, ":")?;
                subject.record("run", &project, &server.1, &agent(STEP as usize, 0.0, 80))?;
                recording = Some((usage(&subject, "run")?.input_tokens, subject, server));
            }
            let (prefix, subject, _) = recording.as_ref().context("nothing was recorded")?;
            Ok(|| {
                round += 1;
                let mut fork = api::Fork::new(format!("run@{STEP}"), format!("try-{count}-{round}"));
                // No earlier fork has had this hint, so only the recorded prefix can be in the cache.
                (fork.count, fork.orders) =
                    (Some(count), vec![Order::Say { text: format!("{round}{count} is a hint.") }]);
                timed(|| {
                    for fork in subject.client.call(&fork)? {
                        ensure!(subject.client.call(&api::Wait::new(&fork.name))?.status == Some(0), "a fork failed");
                        hits.push((usage(subject, &fork.name)?.cached_tokens, *prefix));
                    }
                    Ok(())
                })
            })
        });
        if let Some((least, prefix)) = hits.iter().min() {
            let share = 100.0 * *least as f64 / *prefix as f64;
            bench.note(format!("At a fan-out of {count}, each fork had at least {least} of {prefix} shared tokens from the cache: {share:.1}%."));
        }
    }
}
