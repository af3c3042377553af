//! Refuses what needs more users or groups than the daemon's range of subordinate ids has.

use anyhow::{Result, bail};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_trace::{AnyId, IdMap};

use super::StartPoint;
use crate::caller::Caller;
use crate::machine::{Engine, Machine};

fn refusal(subject: impl std::fmt::Display, ids: IdMap, id: AnyId) -> Error {
    Error::conflict(format!("{subject} has {}", ids.explain(id)))
        .hint("make your range in that file longer, and run `coppice daemon stop`")
}

pub(super) fn check_user(policy: &Policy) -> Result<()> {
    let ids = policy.ids();
    let Some(image) = policy.image.as_ref().filter(|_| ids.range().is_some()) else { return Ok(()) };
    let groups = [&image.gid].into_iter().chain(&image.groups).copied().map(AnyId::Group);
    match [AnyId::User(image.uid)].into_iter().chain(groups).find(|id| ids.lacks(*id)) {
        Some(id) => bail!(refusal("the image's user", ids, id)),
        None => Ok(()),
    }
}

/// Refuses a pulled step that has a file whose owner is beyond the range. A step of this store's own gets only a warning,
/// since it may be from before there was a range, when such files were root's too.
pub(super) fn check_files(engine: &Engine, from: StartPoint, machine: &Machine, caller: &dyn Caller) -> Result<()> {
    let Some((path, id)) = machine.layers.beyond_range(&*engine.store)? else { return Ok(()) };
    let refusal = refusal(path.display(), machine.policy.ids(), id);
    if engine.store.is_pulled(from.id)? {
        bail!(refusal);
    }
    caller.warn(format!("{refusal}, so root stands in for that"));
    Ok(())
}

impl Engine {
    /// For a history that is about to begin.
    pub fn check_image_fits(&self, policy: &Policy, caller: &dyn Caller) -> Result<()> {
        let Some(image) = policy.image.as_ref().filter(|_| policy.ids().range().is_some()) else { return Ok(()) };
        check_user(policy)?;
        match self.stack_of_image(image.files, &|| Ok(None), caller)?.beyond_range(&*self.store)? {
            Some((path, id)) => bail!(refusal(format!("the image's {}", path.display()), policy.ids(), id)),
            None => Ok(()),
        }
    }
}
