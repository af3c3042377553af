//! Which paths a branch may change.

use std::collections::BTreeSet;
use std::path::Path;

use coppice_trace::OsText;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The deepest rule above a path decides, and with none it is writable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Access {
    pub read_only: Vec<OsText>,
    pub writable: Vec<OsText>,
}

#[doc(hidden)]
impl Access {
    /// Parents come before their children, each with whether it is read-only.
    pub fn rules(&self) -> impl Iterator<Item = (&Path, bool)> {
        let read_only = self.read_only.iter().map(|path| (path.path(), true));
        read_only.chain(self.writable.iter().map(|path| (path.path(), false))).collect::<BTreeSet<_>>().into_iter()
    }

    pub fn is_read_only(&self, path: &Path) -> bool {
        let depth = |rules: &[OsText]| rules.iter().filter(|rule| path.starts_with(rule)).map(|rule| rule.len()).max();
        depth(&self.read_only).is_some_and(|deepest| Some(deepest) >= depth(&self.writable))
    }

    /// Allows what both do, with no rule to spare.
    pub fn shared_with(&self, other: &Self) -> Self {
        let mut shared = Self::default();
        for path in self.rules().chain(other.rules()).map(|(path, _)| path).collect::<BTreeSet<_>>() {
            match (shared.is_read_only(path), self.is_read_only(path) || other.is_read_only(path)) {
                (false, true) => shared.read_only.push(path.into()),
                (true, false) => shared.writable.push(path.into()),
                _ => {}
            }
        }
        shared
    }
}
