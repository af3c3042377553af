//! What a commit from another store may do here.
//!
//! It keeps its bytes and so its id, with all that it names: a policy, an upstream, undo actions. None of those is
//! used. Whoever pulls it grants it terms, which stand in for them.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail};
use coppice_machine::Caller;
use coppice_policy::{Policy, Service, View, credentials_in};
use coppice_runtime::api::Pull;
use coppice_sandbox::Layout;
use coppice_trace::{Commit, Objects, OsText, Store};

use super::narrowing::asked_of;
use super::{Asked, Hints, MAX_RULES, home, is_system, this_host};
use crate::permissions::keep_private;

const GRANT_LOST: &str = "it came from another store, and what it was granted was lost with the index; pull it again";

/// All that a puller allows.
#[derive(Default)]
pub struct Grant {
    pub rights: Policy,
    /// The host's folders that it may have as volumes.
    writable: Vec<OsText>,
    env: BTreeMap<String, OsText>,
}

/// Refuses a malformed policy from another store, whose paths would be joined to real ones.
fn check_form(policy: &Policy) -> Result<()> {
    let Policy { project, subfolder, repositories, home, volumes, access, hidden, view, image, env, hosts, .. } =
        policy;
    let lists = [repositories, volumes, &access.read_only, &access.writable, hidden].into_iter().flatten();
    let viewed = view.iter().flat_map(|view| view.private.iter().chain(&view.shown));
    if lists.clone().count() + hosts.len() > 4 * MAX_RULES || viewed.clone().count() > 10 * MAX_RULES {
        bail!("its policy has too many rules");
    }
    let is_plain = |path: &Path| path.is_absolute() && !path.components().any(|part| part == Component::ParentDir);
    let mut paths = lists
        .chain(viewed)
        .chain([project])
        .chain(subfolder)
        .chain(home)
        .chain(image.iter().map(|image| &image.workdir));
    if let Some(path) = paths.find(|path| !is_plain(path.path()) || is_system(path.path())) {
        bail!("its policy has the path {path}, which no branch can have");
    }
    let (services, mut mounts) = (policy.services(), image.iter().flat_map(|image| &image.mounts));
    let is_plain_volume = |path: &OsText| is_plain(path.path()) && !is_system(path.path());
    anyhow::ensure!(
        services.len() <= Service::MOST
            && services.iter().all(|service| Service::is_name(&service.name))
            && mounts.clone().count() <= MAX_RULES
            && mounts.all(|mount| is_plain_volume(&mount.source) && is_plain_volume(&mount.target)),
        "its policy has malformed services"
    );
    anyhow::ensure!(
        env.keys().all(|name| !name.is_empty() && !name.contains('=')),
        "its policy has a malformed variable"
    );
    Ok(())
}

fn home_in(env: &BTreeMap<String, OsText>) -> Option<PathBuf> {
    env.get("HOME").and_then(|home| home.path().canonicalize().ok())
}

/// What a new branch of the puller's would see. The history's own project and variables are another's word, and so
/// show nothing.
fn view_for(env: &BTreeMap<String, OsText>, store: &Path, asked: &[PathBuf]) -> View {
    let home = home_in(env);
    home::survey(Hints { asked, ..Hints::of_user(home.as_deref(), env, store) }).view
}

impl Grant {
    /// Why a history that shows the host's files can't show this host's.
    fn obstacle(&self, theirs: &Policy, store: &Path) -> Option<String> {
        let home = home_in(&self.env);
        let secrets = credentials_in(home.as_slice(), &[]);
        let project = theirs.project.path();
        if theirs.host != this_host() {
            return Some(format!("it was recorded without an image, on {}, and this is {}", theirs.host, this_host()));
        }
        if let Some(theirs) = theirs.home.as_ref().filter(|theirs| Some(theirs.path()) != home.as_deref()) {
            return Some(format!("it was recorded without an image, on the home folder {theirs}, which isn't yours"));
        }
        if secrets.iter().map(AsRef::as_ref).chain([store]).any(|secret: &Path| project.starts_with(secret)) {
            return Some(format!("its project, {}, lies in a folder that no branch may see", theirs.project));
        }
        let volume = theirs.volumes.iter().find(|volume| !self.writable.contains(volume))?;
        Some(format!("it writes to the host's folder {volume}, which it gets only from a pull with --rw {volume}"))
    }

    /// The policy of a pulled commit whose grant was lost with the index.
    pub fn none_applied_to(theirs: Policy, store: &Path) -> Result<Policy> {
        let mut grant = Self::default();
        grant.rights.view = Some(view_for(&grant.env, store, &[]));
        let mut policy = grant.applied_to(theirs, store)?;
        policy.obstacle = policy.obstacle.map(|_| GRANT_LOST.to_owned());
        Ok(policy)
    }

    pub fn applied_to(&self, mut theirs: Policy, store: &Path) -> Result<Policy> {
        check_form(&theirs)?;
        theirs.obstacle = theirs.image.is_none().then(|| self.obstacle(&theirs, store)).flatten();
        (theirs.gates, theirs.reviews, theirs.granted_upstream) = Default::default();
        // Another store's owner has granted these, so they are now just variables of its history.
        theirs.granted = Default::default();
        theirs.hook_env = Some(self.env.clone());
        let mut policy = theirs.within(&self.rights);
        if policy.obstacle.is_some() {
            // `diff` and `merge` still look at the host through it.
            (policy.home, policy.volumes) = (None, Vec::new());
        }
        Ok(policy)
    }
}

pub fn grant(
    store: &Store,
    objects: &impl Objects,
    commit: &Commit,
    request: &Pull,
    granted_upstream: Option<String>,
    caller: &dyn Caller,
) -> Result<Grant> {
    let (mut base, given) = (objects.load::<Policy>(commit.policy)?, request.permissions.clone());
    check_form(&base)?;
    (base.hosts, base.obstacle, base.granted_upstream) = (Vec::new(), None, granted_upstream);

    let Asked { policy: mut rights, writable, mut named } =
        asked_of(objects, (&request.rev, commit), (&base, &Layout::plan(&base, store.folder())?), given, caller)?;
    named.retain(|path| !path.starts_with(&base.project) || path.canonicalize().is_ok_and(|real| real == *path));
    rights.view = Some(view_for(&request.inherited, store.folder(), &named));
    keep_private(store.folder(), home_in(&request.inherited).as_deref(), caller);
    Ok(Grant { rights, writable, env: request.inherited.clone() })
}
