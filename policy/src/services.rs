//! The services of a compose project, which run in a branch beside its own programs.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use coppice_trace::{OsText, SERVICES_FOLDER};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Service {
    pub name: String,
    /// Whether the branch's commands run in it. Each other service has a root of its own.
    pub is_main: bool,
    /// With its arguments. The main service may have none.
    pub program: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub workdir: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub depends_on: BTreeMap<String, Condition>,
    pub health: Option<HealthCheck>,
    pub restart: Restart,
}

/// What a service waits for in another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    #[default]
    ServiceStarted,
    ServiceHealthy,
    ServiceCompletedSuccessfully,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HealthCheck {
    pub program: Vec<String>,
    pub interval_ms: u64,
    pub timeout_ms: u64,
    /// Failures don't count for so long, and the interval is `start_interval_ms` meanwhile.
    pub start_period_ms: u64,
    pub start_interval_ms: u64,
    pub retries: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    No,
    OnFailure,
    Always,
}

/// A path that shows what another has. Both are as the branch's steps have them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct VolumeMount {
    pub source: OsText,
    pub target: OsText,
    pub is_read_only: bool,
    /// Whether its source is in the project, whose hidden and read-only paths it then has too.
    pub is_of_project: bool,
}

#[doc(hidden)]
impl VolumeMount {
    /// Where steps have a file that is seen at this path. `None` unless one of the mounts shows it.
    pub fn source_of(mounts: &[Self], path: &std::path::Path) -> Option<PathBuf> {
        let mount = mounts.iter().rfind(|mount| path.starts_with(&mount.target))?;
        Some(mount.source.path().components().chain(path.strip_prefix(&mount.target).ok()?.components()).collect())
    }
}

#[doc(hidden)]
impl Service {
    /// Their addresses are the block of 64 from here, which no network routes.
    pub const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 64);
    pub const MOST: usize = 64;

    /// That of the service with this place in a policy's list.
    pub fn address(index: usize) -> Ipv4Addr {
        (Self::FIRST_ADDRESS.to_bits() + index as u32).into()
    }

    /// Compose's rule, which also makes it the name of one folder.
    pub fn is_name(name: &str) -> bool {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.len() <= 128
            && name.chars().all(|each| each.is_ascii_alphanumeric() || "._-".contains(each))
    }

    /// The folder with its log and its root.
    pub fn folder(&self) -> PathBuf {
        Path::new(SERVICES_FOLDER).join(&self.name)
    }

    pub fn root(&self) -> PathBuf {
        if self.is_main { "/".into() } else { self.folder().join("root") }
    }
}
