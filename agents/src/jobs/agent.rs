//! The program that works on a task, and how it is started.

use std::collections::BTreeMap;

use anyhow::Result;
use coppice_protocols::upstream::check_upstream;
use coppice_runtime::model::Order;
use coppice_runtime::{Error, Id, OsText, api};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::jobs::job::Job;

const PROMPT: &str = "{prompt}";

/// Any program that `coppice run` can record. In a rollout or a team, one without a program is the built-in agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Agent {
    /// The word `{prompt}`, or `OPTION={prompt}`, stands for the task's. Without one, that is the program's input.
    pub program: Vec<OsText>,
    pub upstream: Option<String>,
    /// In place of the one that the agent names.
    pub model: Option<String>,
    /// Fields to set in each of its requests, such as `temperature`.
    pub settings: BTreeMap<String, Value>,
    /// A command that installs it, once for each task, as on an image that lacks it.
    pub install: Option<String>,
    /// Each of its calls to the policy's model is a turn, and none is for a title or the like. Only a rollout needs to know.
    pub no_side_calls: bool,
    /// The environment, image and permissions of its branches. The name and the folder don't count.
    pub sandbox: api::Create,
}

impl Default for Agent {
    fn default() -> Self {
        let (program, upstream, model, settings, install, no_side_calls) = Default::default();
        Self { program, upstream, model, settings, install, no_side_calls, sandbox: api::Create::new("", ".") }
    }
}

/// What is before the placeholder, if the word is one.
fn before_prompt(word: &OsText) -> Option<&str> {
    let start = word.to_str()?.strip_suffix(PROMPT)?;
    (start.is_empty() || start.ends_with('=') && !start.contains(char::is_whitespace)).then_some(start)
}

impl Agent {
    pub(crate) fn is_built_in(&self) -> bool {
        self.program.is_empty()
    }

    /// The agent's part of a job's identity. Fails unless the agent is a program and its options make sense.
    pub(crate) fn identity(&self) -> Result<Value, Error> {
        if self.is_built_in() {
            return Err(Error::invalid("the agent needs a program"));
        }
        self.identity_of_any()
    }

    /// The same for one that may be the built-in agent.
    pub(crate) fn identity_of_any(&self) -> Result<Value, Error> {
        if let Some(word) =
            self.program.iter().find(|word| word.to_string().contains(PROMPT) && before_prompt(word).is_none())
        {
            let error = Error::invalid(format!(
                "{PROMPT} must be a word of its own, or a prompt could run as code in {word:?}"
            ));
            return Err(error.hint(format!("for a shell, write: sh -c 'agent \"$1\"' sh {PROMPT}")));
        }
        let is_placeholder = |word: &&OsText| {
            let name = word.to_str().and_then(|word| word.rsplit('=').next()?.strip_prefix('{')?.strip_suffix('}'));
            name.is_some_and(|name| !name.is_empty() && name.chars().all(|each| each.is_alphabetic() || each == '_'))
        };
        if let Some(word) = self.program.iter().find(is_placeholder).filter(|_| self.reads_prompt()) {
            let error = Error::invalid(format!(
                "the agent would be given {word} as it stands, since only {PROMPT} is filled in"
            ));
            return Err(error.hint("if that is meant, start the agent from a script"));
        }
        self.upstream.as_deref().map(check_upstream).transpose().map_err(|error| Error::invalid(error.to_string()))?;
        let api::Create { env, image, permissions, .. } = &self.sandbox;
        let image = image.as_ref().map(|image| json!([image.source, image.user, image.workdir]));
        Ok(json!([self.program, self.model, self.settings, env, permissions, image, self.install]))
    }

    fn reads_prompt(&self) -> bool {
        self.program.iter().all(|word| before_prompt(word).is_none())
    }

    /// The orders that give a run, or a fork of one, this agent's server, model and settings.
    pub(crate) fn orders(&self) -> Vec<Order> {
        let settings =
            (!self.settings.is_empty()).then(|| Order::Settings { fields: self.settings.clone(), protocol: None });
        let model = self.model.clone().map(|name| Order::Model { name });
        self.upstream.clone().map(|url| Order::Upstream { url }).into_iter().chain(model).chain(settings).collect()
    }

    /// Starts it in the background. `adjust` has the last word on the request.
    pub(crate) fn start(
        &self,
        job: &Job,
        name: &str,
        (from, prompt): (Id, &str),
        adjust: impl FnOnce(&mut api::Run),
    ) -> Result<()> {
        let fill =
            |word: &OsText| before_prompt(word).map_or_else(|| word.clone(), |start| format!("{start}{prompt}").into());
        let mut branch = api::Create::default();
        (branch.name, branch.home) = (name.to_owned(), self.sandbox.home.clone());
        (branch.profile, branch.no_profile) = (self.sandbox.profile.clone(), self.sandbox.no_profile);
        let mut run = api::Run::new(branch, Vec::from_iter(self.program.iter().map(fill)));
        (run.from, run.upstream, run.budget, run.detach) =
            (Some(from.to_string()), self.upstream.clone(), job.budget, true);
        (run.orders, run.has_input, run.is_input_whole) = (self.orders(), self.reads_prompt(), true);
        run.orders.retain(|order| !matches!(order, Order::Upstream { .. }));
        adjust(&mut run);
        job.bring(from)?;
        job.anew(name, || job.client.call_with_input(&run, std::io::Cursor::new(prompt.to_owned()), |_| Ok(())))?;
        Ok(())
    }
}
