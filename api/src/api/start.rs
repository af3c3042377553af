//! What a new branch starts from, and what it may do.

use std::collections::BTreeMap;
use std::path::Path;

use coppice_policy::HostRule;
use coppice_trace::OsText;
use coppice_trace::effect::Hook;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Starts a branch on a folder. Paths are absolute.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Create {
    pub name: String,
    /// On an image it may be empty, and the image's working directory is then the project.
    pub dir: OsText,
    /// If `dir` is a subfolder of a git repository, the project is that repository, and the branch starts in `dir`.
    #[serde(default)]
    pub whole_repository: bool,
    /// The project starts empty, whatever the host has at `dir`, and the host needn't have that folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_empty: bool,
    /// The variables that were asked for.
    #[serde(default)]
    pub env: BTreeMap<String, OsText>,
    /// The caller's own, such as `PATH`. A branch on an image gets only `TERM` of these.
    #[serde(default)]
    pub inherited: BTreeMap<String, OsText>,
    #[serde(default)]
    pub image: Option<Image>,
    /// It is private but for what programs need, and its changes are captured.
    pub home: Option<OsText>,
    /// Further folders that are private in that way, such as `XDG_CONFIG_HOME`.
    #[serde(default)]
    pub private: Vec<OsText>,
    /// An agent that will be run in it, with its arguments, so that its install is shown. `run` fills this in.
    #[serde(default)]
    pub program: Vec<OsText>,
    /// The name of that agent's profile. By default it is chosen by the program's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_profile: bool,
    pub umask: Option<u32>,
    #[serde(default)]
    pub permissions: Permissions,
    /// Absolute paths in the project, without links, that aren't taken in. Unlike a hidden path, each leaves no trace.
    #[serde(default)]
    pub left_out: Vec<OsText>,
}

/// A branch's root, in place of the host's files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Image {
    /// An OCI layout, an archive, a root folder or a folder with a Dockerfile, with `:TAG` if it holds several. Or else a
    /// reference to a registry.
    pub source: String,
    /// Where a relative path starts.
    pub from: OsText,
    /// `USER[:GROUP]`, in place of the image's own.
    pub user: Option<String>,
    /// By default the image's, and if that names none, the project.
    pub workdir: Option<OsText>,
    /// What the commands of a Dockerfile may reach. By default the branch's hosts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build_hosts: Option<Vec<HostRule>>,
    /// Services to run in the branch. The source may then be empty. If it isn't, it is the main service's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compose: Option<Compose>,
}

/// A compose project.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Compose {
    /// Each adds to those before it. There may be none.
    pub files: Vec<OsText>,
    /// The one that the branch's commands run in. By default `main`.
    pub service: Option<String>,
    /// Unless the files give it a command, that service runs only its image's entry point, with `sleep infinity`.
    pub is_idle: bool,
    /// For the files, besides the branch's own.
    pub variables: BTreeMap<String, String>,
    /// Further volumes of that service: each name with its path.
    pub volumes: BTreeMap<String, String>,
}

impl Image {
    /// A relative path starts at the current folder.
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), from: std::env::current_dir().unwrap_or("/".into()).into(), ..Self::default() }
    }
}

/// What a branch may do. A relative path starts at the folder that it was started in, and one under `~` at the home folder.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Permissions {
    pub read_only: Vec<OsText>,
    /// One inside the project makes the rest of the project read-only.
    pub writable: Vec<OsText>,
    pub hidden: Vec<OsText>,
    /// By default none, or for a fork those of its source.
    pub hosts: Option<Vec<HostRule>>,
    /// The most bytes of memory.
    pub memory: Option<u64>,
    /// The most processes and threads.
    pub pids: Option<u32>,
    pub gates: Vec<Hook>,
    pub reviews: Vec<Hook>,
    /// More of these, as TOML.
    pub file: Option<PolicyFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct PolicyFile {
    /// For messages.
    pub name: String,
    pub text: String,
}

impl PolicyFile {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Self {
        Self { name: name.into(), text: text.into() }
    }
}

/// Of this process's environment, what is safe to pass on.
pub(super) fn inherited() -> BTreeMap<String, OsText> {
    let is_passed =
        |name: &str| ["PATH", "HOME", "USER", "TERM", "LANG", "LANGUAGE"].contains(&name) || name.starts_with("LC_");
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into())));
    variables.filter(|(name, _)| is_passed(name)).collect()
}

impl Create {
    /// With this process's home folder and umask, and of its environment only what is safe to pass on.
    pub fn new(name: impl Into<String>, dir: impl AsRef<Path>) -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask = status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
        Self {
            name: name.into(),
            dir: std::path::absolute(&dir).unwrap_or_else(|_| dir.as_ref().to_owned()).into(),
            whole_repository: false,
            is_empty: false,
            env: BTreeMap::new(),
            inherited: inherited(),
            image: None,
            home: std::env::home_dir().map(Into::into),
            private: ["XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"]
                .iter()
                .filter_map(|name| Some(std::env::var_os(name)?.into()))
                .collect(),
            program: Vec::new(),
            profile: None,
            no_profile: false,
            umask,
            permissions: Permissions::default(),
            left_out: Vec::new(),
        }
    }
}

request! {
    /// Unpacks an image ahead, or fetches it again if its tag has moved.
    AddImage { image: Image, .. /** Its `.docker/config.json` has the logins. */ home: Option<OsText>, }
}

request! {
    /// Builds a folder with a Dockerfile. `:STAGE` after the folder names the stage that is wanted.
    BuildImage {
        image: Image,
        ..
        /// By which it can be used afterwards.
        name: Option<String>,
        /// Values for its `ARG`s.
        arguments: BTreeMap<String, String>,
        /// What its commands may reach.
        hosts: Vec<HostRule>,
        no_cache: bool,
        /// Its `.docker/config.json` has the logins.
        home: Option<OsText>,
    }
}

request! {
    /// Makes an image of the files of a revision that is on an image.
    CommitImage { rev: String, name: String, }
}

request! {
    /// Forgets an image. Its branches keep what they need.
    RemoveImage { image: Image, }
}

request! { ListImages {} }

request! {
    /// Lists the built-in profiles of agents, and the user's own.
    ListProfiles { home: OsText, }
}

request! {
    /// Lets a branch do more, without a restart. Only the store's owner can ask for that, and it is recorded.
    Allow {
        branch: String,
        ..
        /// A registry's name stands for its hosts.
        hosts: Vec<HostRule>,
        /// It loses the hosts that it has, and if those were more, its connections.
        replaces_hosts: bool,
        /// For commands that start later.
        env: BTreeMap<String, OsText>,
        /// Absolute paths that are private to it, and are to be shown.
        read_only: Vec<OsText>,
        writable: Vec<OsText>,
    }
}
