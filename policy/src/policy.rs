use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use coppice_trace::codec::{Encoding, Format};
use coppice_trace::effect::Hook;
use coppice_trace::{Id, IdMap, OsText, Owner};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Access, Grants, HostRule, Service, View, Visibility, VolumeMount, credentials_in};

/// What a branch may see and do. Every fork inherits it. Paths are absolute, and free of symbolic links.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Policy {
    pub project: OsText,
    /// The folder in the project that the history was started in, unless that is its top.
    #[serde(default)]
    pub subfolder: Option<OsText>,
    /// The git folders of the project's work trees that lie outside it. Steps hold them as they hold the project.
    #[serde(default)]
    pub repositories: Vec<OsText>,
    pub home: Option<OsText>,
    pub env: BTreeMap<String, OsText>,
    pub umask: u32,
    /// Further folders of the host whose changes are captured.
    pub volumes: Vec<OsText>,
    pub access: Access,
    pub hidden: Vec<OsText>,
    /// None on an image. Otherwise a policy without one, as of format 1, shows all but the usual credentials.
    #[serde(default)]
    pub view: Option<View>,
    pub hosts: Vec<HostRule>,
    /// Set where it has lost all its hosts. Its processes may still use the network interface that came with those.
    #[serde(default)]
    pub keeps_interface: bool,
    /// In bytes.
    pub memory: Option<u64>,
    /// The most processes and threads.
    pub pids: Option<u32>,
    /// Each must allow every command, tool call and connection.
    pub gates: Vec<Hook>,
    /// Each must allow every step.
    pub reviews: Vec<Hook>,
    /// In place of the host's files.
    #[serde(default)]
    pub image: Option<Image>,
    /// Without an image: the host's operating system, and the user, when the history began.
    #[serde(default)]
    pub host: String,
    /// The variables that hooks run with, where `env` comes from an image or from another store.
    #[serde(default)]
    pub hook_env: Option<BTreeMap<String, OsText>>,
    /// Why a history from another store can't run on this machine.
    #[serde(default)]
    pub obstacle: Option<String>,
    /// What an agent in a step from another store may ask, in place of its own.
    #[serde(default)]
    pub granted_upstream: Option<String>,
    /// What the store's owner has added since the history began.
    #[serde(default)]
    pub granted: Grants,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "PolicyImage")]
#[non_exhaustive]
pub struct Image {
    pub source: String,
    pub digest: String,
    /// Its root directory.
    pub files: Id,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// That user as it was asked for, or as the image names it.
    #[serde(default)]
    pub user: String,
    pub workdir: OsText,
    /// Whether the project was a folder of the host's, and not one of the image.
    pub has_folder: bool,
    /// Each after those that it depends on.
    #[serde(default)]
    pub services: Vec<Service>,
    /// The volumes that services share or can't write to, outer ones first.
    #[serde(default)]
    pub mounts: Vec<VolumeMount>,
}

#[doc(hidden)]
impl Image {
    /// With root as its user, at `/`.
    pub fn new(source: String, digest: String, files: Id) -> Self {
        let (groups, user, services, mounts) = Default::default();
        Self {
            source,
            digest,
            files,
            uid: 0,
            gid: 0,
            groups,
            user,
            workdir: "/".into(),
            has_folder: false,
            services,
            mounts,
        }
    }
}

#[doc(hidden)]
impl Format for Policy {
    const NAME: &'static str = "policy";
    // A reader of version 1 would pass over the view, and show the whole home folder.
    const VERSION: u32 = 2;
    const ENCODING: Encoding = Encoding::Json;
}

#[doc(hidden)]
impl Policy {
    pub fn workdir(&self) -> &Path {
        self.image.as_ref().map_or(self.start(), |image| image.workdir.path())
    }

    /// The folder that the history was started in.
    pub fn start(&self) -> &Path {
        self.subfolder.as_ref().unwrap_or(&self.project).path()
    }

    /// The project, and then its repositories.
    pub fn roots(&self) -> impl DoubleEndedIterator<Item = &Path> {
        [&self.project].into_iter().chain(&self.repositories).map(OsText::path)
    }

    pub fn is_in_project(&self, path: &Path) -> bool {
        self.roots().any(|root| path.starts_with(root))
    }

    /// Who runs the branch's programs on an image.
    pub fn user(&self) -> Option<Owner> {
        self.image.as_ref().map(|image| Owner { uid: image.uid, gid: image.gid })
    }

    pub fn services(&self) -> &[Service] {
        self.image.as_ref().map_or(&[], |image| &image.services)
    }

    /// The users and groups that its branches have on this machine.
    pub fn ids(&self) -> IdMap {
        self.user().map_or(IdMap::Same, IdMap::of_image)
    }

    /// Whether its sandbox has a network interface besides the loopback.
    pub fn has_interface(&self) -> bool {
        !self.hosts.is_empty() || self.keeps_interface
    }

    /// Fit for the processes of a step that ran under `step`. It allows no more than before.
    pub fn with_interface_of(self, step: &Self) -> Self {
        Self { keeps_interface: self.hosts.is_empty() && step.has_interface(), ..self }
    }

    pub fn has_root_of(&self, other: &Self) -> bool {
        self.image.as_ref().map(|image| image.files) == other.image.as_ref().map(|image| image.files)
    }

    /// Which of the host's files it sees, apart from the stores and the hidden paths.
    pub fn visibility(&self) -> Visibility {
        if let Some(view) = &self.view {
            return view.visibility();
        }
        let account = crate::account().map(|account| account.home);
        let others = std::fs::read_dir("/home").into_iter().flatten().flatten().map(|entry| entry.path());
        let own = self.home.iter().map(|home| home.path().to_owned());
        let homes = own.chain(account).chain(others).chain(["/root".into()]).filter(|home| home.is_dir());
        let mut visibility = Visibility::default();
        for path in credentials_in(&Vec::from_iter(homes.collect::<BTreeSet<PathBuf>>()), &[]) {
            // Someone who works inside such a folder means to show it.
            if !self.project.path().starts_with(&path) {
                visibility.make_private(path);
            }
        }
        visibility
    }

    /// Whether a branch is barred from changing this path.
    pub fn protects(&self, path: &Path) -> bool {
        self.access.is_read_only(path) || self.hides(path)
    }

    pub fn hides(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    /// Whether it hides a path of the project that another policy shows.
    pub fn hides_more_than(&self, other: &Self) -> bool {
        self.hidden.iter().any(|path| self.is_in_project(path.path()) && !other.hides(path.path()))
    }

    /// Allows only what both do. `None` if they are for different surroundings.
    pub fn shared_with(&self, other: &Self) -> Option<Self> {
        let [ours, theirs] = [self, other]
            .map(|each| (&each.project, &each.home, &each.env, each.umask, &each.volumes, each.user(), each.workdir()));
        (ours == theirs && self.has_root_of(other)).then(|| self.within(other))
    }

    /// In its own surroundings, with no more rights than `other` has.
    pub fn within(&self, other: &Self) -> Self {
        fn both<T: Clone + PartialEq>(ours: &[T], theirs: &[T]) -> Vec<T> {
            ours.iter().chain(theirs.iter().filter(|each| !ours.contains(each))).cloned().collect()
        }
        let hosts = self.hosts.iter().flat_map(|ours| other.hosts.iter().filter_map(|theirs| ours.shared_with(theirs)));
        let mut hidden = both(&self.hidden, &other.hidden);
        hidden.sort_by(|a, b| a.path().cmp(b.path()));
        hidden.dedup_by(|inner, outer| inner.path().starts_with(outer));
        let view = match (&self.view, &other.view) {
            _ if self.image.is_some() => None,
            (own, None) => own.clone(),
            (own, Some(theirs)) => Some(View {
                copied: own.iter().flat_map(|own| own.copied.clone()).collect(),
                ..self.visibility().shared_with(&theirs.visibility())
            }),
        };
        let shared = Self {
            view,
            access: self.access.shared_with(&other.access),
            hidden,
            hosts: hosts.collect::<BTreeSet<_>>().into_iter().collect(),
            memory: self.memory.into_iter().chain(other.memory).min(),
            pids: self.pids.into_iter().chain(other.pids).min(),
            gates: both(&self.gates, &other.gates),
            reviews: both(&self.reviews, &other.reviews),
            obstacle: self.obstacle.clone().or(other.obstacle.clone()),
            granted_upstream: other.granted_upstream.clone().or(self.granted_upstream.clone()),
            ..self.clone()
        };
        Self { granted: self.granted.clone().left_in(&shared, &other.granted), ..shared }.with_interface_of(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every path up to three deep that is made of the names `a` and `ab`, one of which starts with the other.
    fn paths() -> Vec<PathBuf> {
        let mut paths = vec![PathBuf::from("/")];
        for parent in 0..7 {
            paths.extend(["a", "ab"].map(|name| paths[parent].join(name)));
        }
        paths
    }

    fn any_policy(random: &mut fastrand::Rng) -> Policy {
        let mut some_paths = || Vec::from_iter(paths().into_iter().filter(|_| random.u8(..6) == 0).map(OsText::from));
        Policy {
            access: Access { read_only: some_paths(), writable: some_paths() },
            hidden: some_paths(),
            view: Some(View { private: some_paths(), shown: some_paths(), copied: Vec::new() }),
            hosts: random.choose_multiple(HOSTS, 2).iter().map(|host| host.parse().unwrap()).collect(),
            memory: random.bool().then(|| random.u64(..)),
            ..Policy::default()
        }
    }

    const HOSTS: [&str; 6] = ["*", "*:443", "*.example.org", "a.example.org:80", "localhost", "127.0.0.1:80"];

    #[test]
    fn what_two_policies_share_is_exactly_what_both_allow() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (one, other) = (any_policy(&mut random), any_policy(&mut random));
            let shared = one.shared_with(&other).unwrap();
            let either = |bars: &dyn Fn(&Policy) -> bool| assert_eq!(bars(&shared), bars(&one) || bars(&other));
            for path in paths() {
                either(&|policy| policy.access.is_read_only(&path));
                either(&|policy| policy.hides(&path));
                either(&|policy| policy.visibility().is_private(&path));
            }
            for host in ["a.example.org", "b.example.org", "example.com", "localhost", "127.0.0.1"] {
                for asked in [80, 443].map(|port| HostRule::only(host, port).unwrap()) {
                    either(&|policy| !policy.hosts.iter().any(|rule| rule.covers(&asked)));
                }
            }
            either(&|policy| policy.memory.is_some_and(|most| most < u64::MAX / 2));
        }
    }

    #[test]
    fn policies_for_different_projects_share_nothing() {
        let of = |project: &str| Policy { project: project.into(), ..Policy::default() };
        assert_eq!(of("/a").shared_with(&of("/b")), None);
    }
}
