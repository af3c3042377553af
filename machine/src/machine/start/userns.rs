//! Without root, one user namespace for each map of ids that an image runs with, with the process that makes the other namespaces in it.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use coppice_trace::IdMap;
use parking_lot::Mutex;

use super::only;
use super::zygote::Helper;
use crate::helper::userns;

/// The process, and its user namespace.
type Entry = (Arc<Helper>, Arc<OwnedFd>);

#[derive(Default)]
pub struct UserNamespaces(Mutex<HashMap<IdMap, Entry>>);

impl UserNamespaces {
    fn get(&self, ids: IdMap) -> Result<Entry> {
        let mut all = self.0.lock();
        if let Some(known) = all.get(&ids).filter(|(process, _)| process.is_alive()) {
            return Ok(known.clone());
        }
        // The zygotes of one that was killed are still in its namespace.
        let earlier = all.get(&ids).map(|(_, users)| users.clone());
        let process = Helper::start(Some(userns::ARGUMENT), earlier.clone())?;
        let ((), users) = process.ask(&if earlier.is_none() { ids } else { IdMap::Same }, &[])?;
        Ok(all.entry(ids).insert_entry((process.into(), only(users)?.into())).get().clone())
    }

    /// None for sandboxes that stay in the daemon's namespace.
    fn apart(&self, ids: IdMap) -> Result<Option<Entry>> {
        (ids != IdMap::Same).then(|| self.get(ids)).transpose()
    }

    /// A zygote for the sandboxes that have these ids.
    pub fn blank_for(&self, ids: IdMap) -> Result<Helper> {
        Helper::start(None, self.apart(ids)?.map(|(_, users)| users))
    }

    /// None where the daemon can make them itself.
    pub fn namespaces(&self, ids: IdMap) -> Result<Option<Vec<OwnedFd>>> {
        self.apart(ids)?.map(|(process, _)| process.ask(&(), &[]).map(|((), namespaces)| namespaces)).transpose()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
