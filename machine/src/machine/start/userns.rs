//! Without root, one user namespace for each user that an image runs as, with the process that makes the other namespaces in it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use coppice_trace::Owner;
use parking_lot::Mutex;

use super::only;
use super::zygote::Helper;
use crate::helper::userns;

/// The process, and its user namespace.
type Entry = (Arc<Helper>, Arc<OwnedFd>);

#[derive(Default)]
pub struct UserNamespaces(Mutex<HashMap<Owner, Entry>>);

impl UserNamespaces {
    fn get(&self, user: Owner) -> Result<Entry> {
        let mut all = self.0.lock();
        if let Some(known) = all.get(&user).filter(|(process, _)| process.is_alive()) {
            return Ok(known.clone());
        }
        // The zygotes of one that was killed are still in its namespace.
        let earlier = all.get(&user).map(|(_, users)| users.clone());
        let process = Helper::start(Some(userns::ARGUMENT), earlier.clone())?;
        let ((), users) = process.ask(&earlier.is_none().then_some(user), &[])?;
        Ok(all.entry(user).insert_entry((process.into(), only(users)?.into())).get().clone())
    }

    /// A zygote for this user's sandboxes.
    pub fn blank_for(&self, sole_user: Option<Owner>) -> Result<Helper> {
        Helper::start(None, sole_user.map(|user| self.get(user)).transpose()?.map(|(_, users)| users))
    }

    pub fn namespaces(&self, user: Owner) -> Result<Vec<OwnedFd>> {
        self.get(user)?.0.ask(&(), &[]).map(|((), namespaces)| namespaces)
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
