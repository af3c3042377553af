//! What the store's owner has added to a running branch's permissions.

use std::collections::BTreeMap;

use coppice_trace::OsText;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{HostRule, Policy, View};

/// A policy has their hosts and paths among its own too. This record of them lets a rollback keep them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Grants {
    pub hosts: Vec<HostRule>,
    /// For commands that start later.
    pub env: BTreeMap<String, OsText>,
    /// Private paths that are shown.
    pub read_only: Vec<OsText>,
    pub writable: Vec<OsText>,
    /// The credentials under those, which stay private.
    pub private: Vec<OsText>,
}

fn add_new<T: Clone + PartialEq>(all: &mut Vec<T>, more: &[T]) {
    for each in more {
        if !all.contains(each) {
            all.push(each.clone());
        }
    }
}

#[doc(hidden)]
impl Grants {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn has_paths(&self) -> bool {
        !self.read_only.is_empty() || !self.writable.is_empty()
    }

    /// Those that `earlier` lacks.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut new = self.clone();
        new.hosts.retain(|host| !earlier.hosts.contains(host));
        new.env.retain(|name, value| earlier.env.get(name) != Some(value));
        new.read_only.retain(|path| !earlier.read_only.contains(path));
        new.writable.retain(|path| !earlier.writable.contains(path));
        new.private
            .retain(|path| new.read_only.iter().chain(&new.writable).any(|shown| path.path().starts_with(shown)));
        new
    }

    /// Those that a policy still has, after it was narrowed to one with the grants `other`.
    pub(crate) fn left_in(mut self, policy: &Policy, other: &Self) -> Self {
        let is_shown =
            |path: &OsText| policy.view.as_ref().is_some_and(|view| !view.visibility().is_private(path.path()));
        self.hosts.retain(|host| policy.hosts.iter().any(|rule| rule.covers(host)));
        self.env.retain(|name, _| other.env.contains_key(name));
        self.read_only.retain(is_shown);
        self.writable.retain(is_shown);
        self.since(&Self::default())
    }
}

#[doc(hidden)]
impl Policy {
    /// With no hosts, not even those that were granted. Its processes keep their interface.
    pub fn without_hosts(&self) -> Self {
        let mut bare = Self { hosts: Vec::new(), ..self.clone() }.with_interface_of(self);
        bare.granted.hosts.clear();
        bare
    }

    /// The only way to a policy that allows more. Unless the owner asks for that, the result must be narrowed to a branch's own.
    pub fn widened(&self, grants: &Grants) -> Self {
        let (mut wider, grants) = (self.clone(), grants.since(&self.granted));
        add_new(&mut wider.hosts, &grants.hosts);
        wider.hosts.sort();
        wider = wider.with_interface_of(self);
        if let Some(view) = wider.view.as_mut().filter(|_| grants.has_paths()) {
            let mut visibility = view.visibility();
            grants.read_only.iter().chain(&grants.writable).for_each(|path| visibility.show(path.path()));
            grants.private.iter().for_each(|path| visibility.make_private(path.path()));
            *view = View { copied: view.copied.clone(), ..visibility.view() };
            // What it could write under such a path, as in its project, it still can.
            let seen = self.view.iter().flat_map(|view| &view.shown).chain(&self.repositories).chain([&self.project]);
            let is_below = |path: &&OsText| grants.read_only.iter().any(|above| path.path().starts_with(above));
            wider
                .access
                .writable
                .extend(seen.filter(is_below).filter(|path| !self.access.is_read_only(path.path())).cloned());
            add_new(&mut wider.access.read_only, &grants.read_only);
            wider.access = wider.access.shared_with(&Default::default());
        }
        add_new(&mut wider.granted.hosts, &grants.hosts);
        wider.granted.env.extend(grants.env);
        add_new(&mut wider.granted.read_only, &grants.read_only);
        add_new(&mut wider.granted.writable, &grants.writable);
        add_new(&mut wider.granted.private, &grants.private);
        wider
    }
}
