//! A Harbor task's container, or its verifier's, as a branch.

use std::collections::BTreeMap;

use anyhow::Result;
use coppice_runtime::{HostRule, OsText, api};
use serde::Serialize;

use super::harbor;
use crate::jobs::check::archive;
use crate::jobs::check::verifier::ROOT;
use crate::jobs::job::Job;

const MAKE_LOGS: &str = "mkdir -p /logs/{agent,artifacts,verifier} && chmod 777 /logs/{agent,artifacts,verifier}";

/// What a task asks of its container. The agent's options and the job's take precedence.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Container {
    pub image: api::Image,
    /// Each value may name one of the agent's variables, as `${NAME}` or `${NAME:-default}`.
    pub env: BTreeMap<String, String>,
    pub hosts: Vec<HostRule>,
    pub memory: Option<u64>,
    /// A folder to lay over its working directory.
    pub files: Option<OsText>,
    /// A command that returns once it is healthy.
    pub health: Option<String>,
}

impl Container {
    /// Fills in a request that has the agent's options, with the image's own user.
    pub fn describe(&self, job: &Job, create: &mut api::Create) -> Result<()> {
        let given = create.env.clone();
        for (name, value) in &self.env {
            create.env.entry(name.clone()).or_insert(harbor::resolve(value, &given)?);
        }
        let mut image = self.image.clone();
        if create.permissions.file.is_none() && create.permissions.hosts.is_none() {
            create.permissions.hosts = Some(self.hosts.clone());
            // As under Docker, a task's network policy begins only once it is built.
            image.build_hosts = Some(vec!["*".parse()?]);
        }
        create.image = Some(image);
        if create.permissions.file.is_some() && self.memory.is_some() {
            create.permissions.memory = policy_of(job, create)?.memory;
        }
        create.permissions.memory = create.permissions.memory.or(self.memory);
        Ok(())
    }

    /// Sets a new branch up as Harbor would before it installs an agent. `user` is the image's own.
    pub fn furnish(&self, job: &Job, branch: &str, user: &str) -> Result<api::Step> {
        let mut step = job.prepare_as(Some(ROOT), branch, "making /logs", MAKE_LOGS, Vec::new())?;
        if let Some(files) = &self.files {
            step = job.prepare_as(
                Some(ROOT),
                branch,
                "unpacking the task's files",
                archive::UNPACK,
                archive::pack(files.path())?,
            )?;
        }
        self.health.as_ref().map_or(Ok(step), |health| {
            job.prepare_as(Some(user), branch, "the task's health check", health, Vec::new())
        })
    }
}

fn policy_of(job: &Job, create: &api::Create) -> Result<coppice_runtime::Policy> {
    let mut show = api::ShowPolicy::new();
    show.of_new = Some(create.clone());
    Ok(job.client.call(&show)?.policy)
}

/// Who Harbor runs a command as, unless it names a user.
pub fn usual_user(job: &Job, create: &api::Create) -> Result<String> {
    Ok(policy_of(job, create)?.image.map(|image| image.user).filter(|user| !user.is_empty()).unwrap_or(ROOT.to_owned()))
}
