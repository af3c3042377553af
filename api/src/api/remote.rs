//! Revisions on their way between stores.

use std::collections::BTreeMap;

use coppice_trace::OsText;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::start::{Permissions, inherited};

/// A remote store.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Remote {
    /// The absolute path of a folder, or `s3://BUCKET/PREFIX`.
    pub url: String,
    /// The `AWS_` variables. They are never stored.
    #[serde(default)]
    pub settings: BTreeMap<String, String>,
}

impl Remote {
    /// With this process's variables. A relative path starts at the current folder.
    pub fn new(url: &str) -> Self {
        let path =
            url.strip_prefix("file://").or(Some(url).filter(|url| !url.contains("://") && !url.starts_with("s3:")));
        let path = path.and_then(|path| Some(crate::Home::at(path).ok()?.path().to_str()?.to_owned()));
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self {
            url: path.unwrap_or(url.to_owned()),
            settings: variables.filter(|(name, _)| name.starts_with("AWS_")).collect(),
        }
    }
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.url.fmt(f)
    }
}

request! {
    /// Sends a revision and its history to a remote store, but for what that has.
    Push {
        rev: String,
        remote: Remote,
        ..
        /// By default that of the branch, if `rev` is one.
        name: Option<String>,
        /// Sends it even if its processes have held the user's login.
        with_login: bool,
    }
}

/// Takes a revision and its history from a remote store, as a branch that runs nothing yet.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Pull {
    pub remote: Remote,
    /// The name or the id that it was pushed under, and maybe `@N`.
    pub rev: String,
    /// By default that name. A branch whose history it continues moves on.
    pub name: Option<String>,
    /// It gets no more than these, and no more than it had. By default, no host.
    #[serde(default)]
    pub permissions: Permissions,
    /// The model server for its agent. The one that the history names isn't used.
    pub upstream: Option<String>,
    /// As in `create`. Its hooks run with these, and `HOME` says whose home folder it may see.
    #[serde(default)]
    pub inherited: BTreeMap<String, OsText>,
}

impl Pull {
    pub fn new(remote: Remote, rev: impl Into<String>) -> Self {
        Self { remote, rev: rev.into(), inherited: inherited(), ..Self::default() }
    }
}

request! {
    /// Lists what was pushed under a name.
    ListRemote { remote: Remote, }
}
