//! After a fault: all that was acknowledged is there, and the operation under way happened wholly or not at all.

use anyhow::{Result, anyhow, ensure};
use coppice_runtime::api;
use serde_json::json;

use super::Mirror;
use crate::faults::Fault;
use crate::model::{Operation, Rev, World};

impl Mirror<'_> {
    pub fn recover(&mut self, fault: Fault) -> Result<()> {
        self.story.push(format!("{fault:?}"));
        let real = self.real_tips()?;
        let lost = self.unsynced.extract_if(.., |name| fault == Fault::PowerCut && !real.contains_key(name));
        for name in Vec::from_iter(lost) {
            self.site.tally.count("fork without a step, lost as the manual allows");
            self.expect(&Operation::Discard { name })?;
        }
        match self.unsure.take() {
            // The sandbox lives on with what the command got done, and a command that ran out of space is a step too.
            Some(ref operation @ (Operation::Step { ref name, .. } | Operation::Merge { ref name, .. }))
                if fault == Fault::FullDisk =>
            {
                if matches!(operation, Operation::Merge { .. }) {
                    let merged: World = self.model.ask(json!({ "ask": "foresee", "operation": operation }))?;
                    // A merge whose step could not be stored has yet to meet its review.
                    let unreviewed: World =
                        self.model.ask(json!({ "ask": "foresee unreviewed", "operation": operation }))?;
                    let found = self.probe(name)?;
                    ensure!(
                        [&self.world, &merged, &unreviewed].iter().any(|world| world.branches[name].live == found),
                        "it is half merged: {found:?}"
                    );
                }
                let (name, tip) = (name.clone(), self.world.branches[name].tip);
                self.site.call(&api::Rollback::new(&name, self.ids[tip].to_string()))?;
                self.expect(&Operation::Rollback { name, rev: Rev::Commit(tip), files_only: false })?;
            }
            Some(operation) if real != self.modelled_tips() => {
                self.site.tally.count("unacknowledged operation that had happened");
                self.expect(&operation)?;
                let new = self.world.branches.iter().find(|(_, branch)| branch.tip == self.ids.len());
                self.ids.extend(new.map(|(name, _)| real.get(name).map_or(self.ids[0], |(id, _)| *id)));
            }
            Some(operation) => {
                self.site.tally.count("unacknowledged operation that went through when it was tried again");
                self.perform(&operation)?;
            }
            None => {}
        }
        self.compare_branches()?;
        for (name, tip) in Vec::from_iter(self.world.branches.iter().map(|(name, branch)| (name.clone(), branch.tip))) {
            self.compare_files(tip)?;
            self.compare_policy(&name)?;
            self.perform(&Operation::look(&name))?;
        }
        Ok(())
    }

    fn expect(&mut self, operation: &Operation) -> Result<()> {
        self.perform_in_model(operation)?.map_err(|failure| {
            let tips = (self.real_tips(), self.modelled_tips());
            anyhow!("the branches have changed, and yet the model answers {operation:?} with {failure:?}: {tips:?}")
        })
    }
}
