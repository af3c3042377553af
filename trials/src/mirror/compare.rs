//! Holds what the daemon has against what the model has.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use anyhow::{Result, ensure};
use coppice_runtime::effect::Hook;
use coppice_runtime::{ErrorKind, Id, api};
use serde_json::json;

use super::Mirror;
use super::real::Reply;
use crate::model::Commit;
use crate::script;

pub fn same<T: PartialEq + Debug>(what: &str, real: T, modelled: T) -> Result<()> {
    ensure!(real == modelled, "the daemon and the model differ in {what}\n daemon: {real:?}\n  model: {modelled:?}");
    Ok(())
}

/// Each branch's last commit and its step's number, by the branch's name.
pub type Tips = BTreeMap<String, (Id, u64)>;

impl Mirror<'_> {
    pub(super) fn real_tips(&self) -> Result<Tips> {
        let own =
            self.site.call(&api::ListBranches::new())?.into_iter().filter(|each| each.name.starts_with(&self.prefix));
        Ok(own.map(|branch| (branch.name, (branch.id, branch.step))).collect())
    }

    pub(super) fn modelled_tips(&self) -> Tips {
        self.world.branches.iter().map(|(name, branch)| (name.clone(), (self.ids[branch.tip], branch.step))).collect()
    }

    pub fn compare_branches(&self) -> Result<()> {
        same("the branches", self.real_tips()?, self.modelled_tips())
    }

    pub(super) fn compare_files(&mut self, id: usize) -> Result<Commit> {
        let (modelled, mut request): (Commit, _) =
            (self.model.ask(json!({ "ask": "commit", "id": id }))?, api::Diff::new(self.ids[id].to_string()));
        request.with_patches = true;
        same("a step's files", &script::read_files(&self.site.call(&request)?)?, &modelled.state.files)
            .map(|()| modelled)
    }

    /// Compares a step with the model's newest commit.
    pub(super) fn compare_step(&mut self, step: &api::Step, reply: &Reply) -> Result<()> {
        let Commit { parents, step: number, is_refusal, state } = self.compare_files(self.ids.len() - 1)?;
        same("whether it was refused", reply.was_refused, is_refusal)?;
        self.site.tally.add("step or merge that a gate or review refused", is_refusal.into());
        let parents: Vec<_> = parents.iter().map(|id| self.ids[*id]).collect();
        same("a step's place", (&step.commit.parents, step.commit.step, step.complete), (&parents, number, true))?;
        reply.printed.iter().try_for_each(|printed| same("the sandbox", &script::read_state(printed)?, &state))
    }

    pub(super) fn compare_policy(&self, name: &str) -> Result<()> {
        let (modelled, mut request) = (&self.world.branches[name], api::ShowPolicy::new());
        request.rev = Some(name.to_owned());
        let real = self.site.call(&request)?.policy;
        let read_only = modelled.live.files.keys().filter(|path| real.protects(&self.project.join(path)));
        same("the read-only paths", &read_only.cloned().collect(), &modelled.read_only)?;
        let commands = |hooks: Vec<Hook>| BTreeSet::from_iter(hooks.into_iter().map(|hook| hook.command));
        let gates = modelled.gates.iter().map(|verb| script::gate(verb));
        let reviews = modelled.reviews.iter().map(|file| script::review(file));
        same("the hooks", [real.gates, real.reviews].map(commands), [gates.collect(), reviews.collect()].map(commands))
    }

    pub(super) fn compare_stored(&self, before: &BTreeSet<usize>) -> Result<()> {
        let mut kept = BTreeSet::new();
        for id in before {
            let mut request = api::Log::new(self.ids[*id].to_string());
            request.limit = Some(1);
            match self.site.call(&request) {
                Err(error) if error.kind == ErrorKind::NotFound => self.site.tally.count("commit that gc freed"),
                found => kept.extend(found.map(|_| [*id])?),
            }
        }
        same("what gc kept", &kept, &self.world.stored)
    }
}
