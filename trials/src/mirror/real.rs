//! The model's operations as requests to the daemon.

use coppice_runtime::{Error, api};

use super::Mirror;
use crate::model::{Command, Operation, Rev};
use crate::script;

#[derive(Default)]
pub struct Reply {
    pub step: Option<api::Step>,
    pub was_refused: bool,
    /// The output of a command that wasn't refused.
    pub printed: Option<String>,
}

impl Mirror<'_> {
    fn spell(&self, rev: &Rev) -> String {
        match rev {
            Rev::Tip(name) => name.clone(),
            Rev::Step(name, number) => format!("{name}@{number}"),
            Rev::Commit(id) => self.ids[*id].to_string(),
        }
    }

    pub(super) fn perform_for_real(&self, operation: &Operation) -> Result<Reply, Error> {
        let site = self.site;
        match operation {
            Operation::Step { name, command, answer } => {
                let input = if matches!(command, Command::Ask) { format!("{answer}\n") } else { String::new() };
                let (executed, printed) = site.exec(name, &script::of(command), input)?;
                let was_refused = executed.refusal.is_some();
                return Ok(Reply {
                    step: Some(executed.step),
                    was_refused,
                    printed: (!was_refused).then_some(printed),
                });
            }
            Operation::Merge { rev, name, on_conflict } => {
                let mut request = api::Merge::new(self.spell(rev), name);
                request.on_conflict = *on_conflict;
                let merged = site.call(&request)?;
                return Ok(Reply { step: merged.step, was_refused: merged.refusal.is_some(), printed: None });
            }
            Operation::Fork { rev, name, files_only, asked } => {
                let mut request = api::Fork::new(self.spell(rev), name);
                (request.files_only, request.permissions) = (*files_only, script::permissions(asked, &self.project));
                site.call(&request)?;
            }
            Operation::Rollback { name, rev, files_only } => {
                let mut request = api::Rollback::new(name, self.spell(rev));
                request.files_only = *files_only;
                site.call(&request)?;
            }
            Operation::Discard { name } => drop(site.call(&api::Discard::new(name))?),
            Operation::Gc { keeps_abandoned } => {
                let mut request = api::Collect::new();
                request.keep_seconds = (!keeps_abandoned).then_some(0);
                site.call(&request)?;
            }
            Operation::Restart { is_kill } => {
                if *is_kill { site.kill() } else { site.stop() }.and_then(|()| site.start())?;
            }
        }
        Ok(Reply::default())
    }
}
