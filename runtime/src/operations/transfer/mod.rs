//! Moves revisions to and from a remote store.

mod download;
mod inventory;
mod pull;
mod push;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_remote::Remote;
use coppice_trace::codec::{Encoding, Format};
use coppice_trace::model::Response;
use coppice_trace::{Event, Id, Objects};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::reach::{Visitor, Walker};
use crate::Error;
use crate::api::{self, ListRemote, RemoteRevision};
use crate::runtime::{Caller, Runtime};

const MAX_REMOTES: usize = 4;

/// A pushed revision, with what the index has about its history.
#[derive(Clone, Serialize, Deserialize)]
struct Label {
    id: Id,
    step: u64,
    /// That of its branch, which may allow less than the commit's own.
    policy: Id,
    notes: Vec<(Id, Event)>,
    /// As the index has them.
    answers: Vec<(Id, Id, Response)>,
}

impl Format for Label {
    const NAME: &'static str = "label";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

/// The last few that were used, with their connections and what is known of their objects.
#[derive(Default)]
pub struct Remotes(Mutex<Vec<(api::Remote, Arc<Remote>)>>);

impl Runtime {
    fn remote(&self, asked: &api::Remote, may_make: bool) -> Result<Arc<Remote>> {
        if std::path::Path::new(&asked.url).starts_with(self.home.path()) {
            return Err(Error::invalid("it is inside the store").into());
        }
        let mut known = self.remotes.0.lock();
        let remote = match known.iter().position(|(known, _)| known == asked) {
            Some(place) => known.remove(place).1,
            None => {
                Remote::open(&asked.url, &asked.settings).map_err(|error| Error::invalid(format!("{error:#}")))?.into()
            }
        };
        known.insert(0, (asked.clone(), remote.clone()));
        known.truncate(MAX_REMOTES);
        drop(known);
        remote.greet(may_make).map(|()| remote)
    }

    pub fn list_remote(&self, ListRemote { remote }: ListRemote, caller: &dyn Caller) -> Result<Vec<RemoteRevision>> {
        let is_a_name = |name: &str| name.parse::<Id>().is_err() && coppice_trace::fault_in_name(name).is_none();
        let labels = self.remote(&remote, false).and_then(|remote| remote.labels(is_a_name));
        let labels = labels.with_context(|| format!("cannot list {}", remote.url))?;
        let sound = labels.into_iter().filter_map(|(name, label)| {
            let Label { id, step, .. } = label.inspect_err(|error| caller.warn(format!("{error:#}"))).ok()?;
            Some(RemoteRevision { name, id, step })
        });
        Ok(sound.collect())
    }
}

/// Walks a commit and all that it stands on. Returns those commits.
fn walk_history(walker: &mut Walker<impl Visitor, impl Objects>, tip: Id) -> Result<HashSet<Id>> {
    let (mut due, mut commits) = (vec![tip], HashSet::new());
    while let Some(id) = due.pop() {
        if commits.insert(id) {
            due.extend(walker.commit(id)?);
        }
    }
    Ok(commits)
}
