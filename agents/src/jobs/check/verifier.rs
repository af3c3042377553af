//! What Harbor does around a task's tests: it runs hooks, collects artifacts, and may carry those to another container.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_runtime::api::{self, Update};
use coppice_runtime::{ErrorKind, Event, HostRule, Id};
use serde::Serialize;

use crate::common::calls::output_given;
use crate::common::excerpts::{brief, last_words};
use crate::common::text::quoted;
use crate::jobs::job::Job;

/// Compose's name for the agent's container.
pub const MAIN: &str = "main";
pub const ROOT: &str = "0";
/// The limit on all of a run's artifacts together.
const MAX_BYTES: usize = 2 << 30;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Verifier {
    /// A command that runs as root just before the tests.
    pub preparation: String,
    /// Who runs the tests. Once a task is staged it has one, as has each hook of the main service.
    pub user: Option<String>,
    /// The hosts that the tests may reach. None leaves them as they are.
    pub hosts: Option<Vec<HostRule>>,
    pub hooks: Vec<Hook>,
    /// Those of the main service first.
    pub artifacts: Vec<Artifact>,
    /// The step that the tests start from, unless they run where the agent did.
    pub separate: Option<Id>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Hook {
    pub command: String,
    pub service: Option<String>,
    pub user: Option<String>,
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Artifact {
    pub path: String,
    pub service: Option<String>,
    pub exclude: Vec<String>,
}

/// What a run hands to its tests.
#[derive(Default)]
pub struct Collected {
    /// Each artifact's path and archive.
    archives: Vec<(String, Vec<u8>)>,
    /// The events of the hooks that ran.
    pub events: Vec<Event>,
}

impl Verifier {
    /// Runs hooks and packs artifacts. `rev` has the agent's work, and is a throwaway branch if there are hooks.
    pub fn collect(&self, job: &Job, rev: &str) -> Result<Collected> {
        let mut collected = Collected::default();
        let artifacts = if self.separate.is_some() { &self.artifacts[..] } else { &[] };
        for of_sidecars in [false, true] {
            let hooks = Vec::from_iter(self.hooks.iter().filter(|hook| hook.service.is_some() == of_sidecars));
            // What the agent has left running is to have no say in what the other services tell.
            let stop = Hook {
                command: "kill -KILL -1".to_owned(),
                service: None,
                user: Some(ROOT.to_owned()),
                timeout_ms: 10_000,
            };
            if of_sidecars && self.separate.is_some() && !hooks.is_empty() {
                stop.run(job, rev)?;
            }
            for hook in hooks {
                let (executed, output) = hook.run(job, rev)?;
                if executed.status != 0 {
                    let (command, said) = (brief(&hook.command, 100), brief(&last_words(&output), 300));
                    job.warn(format!("the hook {command:?} of {rev} ended with status {}: {said}", executed.status));
                }
                collected.events.extend(executed.step.commit.events);
            }
            for artifact in artifacts.iter().filter(|artifact| artifact.service.is_some() == of_sidecars) {
                collected.add(job, rev, artifact)?;
            }
        }
        Ok(collected)
    }

    /// Makes a branch ready for the tests. `variables` is a script that exports what [`Verifier::preparation`] needs.
    pub fn prepare(&self, job: &Job, branch: &str, collected: &mut Collected, variables: &str) -> Result<()> {
        for (path, archive) in std::mem::take(&mut collected.archives) {
            let is_folder = tar::Archive::new(&*archive)
                .entries()?
                .next()
                .transpose()?
                .is_some_and(|top| top.header().entry_type().is_dir());
            let (place, parent) = (
                quoted(&path),
                Path::new(&path).parent().and_then(Path::to_str).filter(|it| !it.is_empty()).unwrap_or("."),
            );
            let command = match is_folder {
                true => format!(
                    "{{ [ -d {place} -a ! -L {place} ] || rm -rf -- {place}; }} && mkdir -p -- {place} && (shopt -s dotglob; rm -rf -- {place}/*) \
                     && tar -xf - -C {place} --strip-components 1 && chmod 777 -- {place}"
                ),
                false => format!("mkdir -p -- {0} && chmod 777 -- {0} && tar -xf - -C {0}", quoted(parent)),
            };
            job.prepare_as(Some(ROOT), branch, &format!("unpacking the artifact {path}"), &command, archive)?;
        }
        job.prepare_as(
            Some(ROOT),
            branch,
            "preparing the tests",
            &format!("{variables}\n{}", self.preparation),
            Vec::new(),
        )?;
        Ok(self.hosts.iter().try_for_each(|hosts| job.set_hosts(branch, hosts))?)
    }
}

impl Hook {
    fn run(&self, job: &Job, branch: &str) -> Result<(api::Executed, Vec<u8>)> {
        let mut exec = api::Exec::new(branch, self.command.clone());
        (exec.user, exec.service, exec.timeout_ms) = (self.user.clone(), self.service.clone(), Some(self.timeout_ms));
        let done = output_given(job.client, &exec, Vec::new())
            .with_context(|| format!("the hook {:?}", brief(&self.command, 100)))?;
        ensure!(!done.0.was_interrupted, "a hook was interrupted");
        Ok(done)
    }
}

impl Collected {
    /// Packs an artifact. As in Harbor, one that isn't there is left out.
    fn add(&mut self, job: &Job, rev: &str, Artifact { path, service, exclude }: &Artifact) -> Result<()> {
        let (mut pack, mut archive) = (api::Pack::new(rev, &**path), Vec::new());
        (pack.service, pack.exclude) = (service.clone(), exclude.clone());
        let room = MAX_BYTES - self.archives.iter().map(|(_, archive)| archive.len()).sum::<usize>();
        let packed = job.client.call_with(&pack, |update| {
            if let Update::Stdout { data } = update {
                archive.extend(data);
            }
            match archive.len() <= room {
                true => Ok(()),
                false => Err(std::io::Error::other(format!("a run's are limited to {} GiB", MAX_BYTES >> 30))),
            }
        });
        match packed {
            Err(error) if error.kind == ErrorKind::NotFound && error.message.contains(" has no ") => {}
            Ok(()) if self.archives.iter().any(|(known, _)| known == path) => {}
            packed => packed
                .map(|()| self.archives.push((path.clone(), archive)))
                .with_context(|| format!("the artifact {path}"))?,
        }
        Ok(())
    }
}
