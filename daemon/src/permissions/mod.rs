//! Turns the permissions that a client asks for into a policy.

mod agent;
mod file;
mod grants;
mod home;
mod image;
mod narrowing;
mod pulled;

use std::collections::BTreeMap;
use std::fmt;
use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use agent::{AgentRequest, Prepared, catalog_of, prepare};
use anyhow::{Result, bail};
use coppice_images::Composed;
use coppice_machine::{Caller, GATEWAY_ADDRESS, MEMORY_WATCH, check_hook, check_pid_max, proxy_env};
use coppice_policy::{Access, HostRule, Policy, Visibility};
use coppice_runtime::api::{Create, Permissions};
use coppice_runtime::{Error, Home};
use coppice_sandbox::{Cgroups, Layout, note_store};
use coppice_trace::{OsText, Store, directory};
pub use grants::grants_for;
use home::Hints;
pub use home::Seeds;
pub use narrowing::asked_of;
pub use pulled::{Grant, grant};

use crate::git;
use crate::permissions::image::on_image;

/// The sandbox has its own of these.
const SYSTEM_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];
/// Less wouldn't run a shell and one program.
const LEAST_MEMORY: u64 = 16 << 20;
const PIDS: std::ops::RangeInclusive<u32> = 4..=4_000_000;
/// Each path is a mount, and each host may be a listener.
const MAX_RULES: usize = 1000;

/// What a path of a policy is named as.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    ReadOnly,
    Writable,
    Hidden,
}

impl Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::ReadOnly => "the read-only path",
            Self::Writable => "the writable path",
            Self::Hidden => "the hidden path",
        })
    }
}

pub fn is_system(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder)) && !path.starts_with("/dev/shm")
}

/// What a branch without an image stands on.
fn this_host() -> String {
    let text = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let field =
        |name: &str| text.lines().find_map(|line| line.strip_prefix(name)).map(|value| value.trim_matches(['"', '\'']));
    let system =
        Vec::from_iter([field("NAME=").or(Some("Linux")), field("VERSION_ID=")].into_iter().flatten()).join(" ");
    format!("{system} as uid {}", rustix::process::geteuid().as_raw())
}

fn existing(path: &Path, what: impl Display) -> Result<PathBuf, Error> {
    let shown = path.display();
    if path.is_relative() {
        return Err(Error::invalid(format!("{what} {shown} is not an absolute path")));
    }
    path.canonicalize().map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => Error::not_found(format!("{what} {shown} doesn't exist")),
        _ => Error::failed(format!("cannot reach {what} {shown}: {error}")),
    })
}

/// What a client asks for.
pub struct Asked {
    pub policy: Policy,
    /// All that were named, even where the policy needs no rule for one.
    pub writable: Vec<OsText>,
    /// The read-only and writable paths before their links are followed.
    named: Vec<PathBuf>,
}

/// What a new history begins with.
pub struct FirstPolicy {
    /// Whether nothing of the host's project is taken in.
    pub is_empty: bool,
    pub policy: Policy,
    /// What is private in the project is left out of it.
    pub visibility: Visibility,
    pub seeds: Seeds,
    /// What its agent's profile sets up.
    pub prepared: Option<Prepared>,
}

/// With each registry's name replaced by its hosts.
fn checked_hosts(hosts: Vec<HostRule>) -> Result<Vec<HostRule>> {
    let mut hosts = Vec::from_iter(hosts.into_iter().flat_map(HostRule::expanded));
    hosts.sort();
    hosts.dedup();
    let is_ours = |port| port == proxy_env::PROXY.port() || GATEWAY_ADDRESS.port() == port;
    match hosts.iter().find(|rule| rule.port().is_some_and(is_ours) && rule.loopback_addresses().next().is_some()) {
        Some(rule) => bail!(Error::invalid(format!("cannot allow {rule}: in a branch, that port is coppice's own"))),
        None => Ok(hosts),
    }
}

/// The hosts that a new history is asked to have.
pub fn hosts_in(given: Permissions) -> Result<Vec<HostRule>> {
    Ok(file::read_in(given)?.hosts.unwrap_or_default())
}

/// Those of a new branch's hidden paths that the host has. A relative one is the host's only if there is a `start`.
pub fn hidden_of_the_host(request: &Create, start: Option<&Path>) -> Result<Vec<PathBuf>> {
    let all = file::read_in(request.permissions.clone())?.hidden.into_iter().chain(request.left_out.clone());
    let whole =
        all.filter_map(
            |path| if path.path().is_absolute() { Some(path.path().to_owned()) } else { Some(start?.join(path)) },
        );
    Ok(whole.filter_map(|path| path.canonicalize().ok()).collect())
}

fn check_has_no_refresh_token(path: &Path) -> Result<(), Error> {
    if coppice_profiles::has_refresh_token(path) {
        let error =
            Error::conflict(format!("{} has a refresh token, and a copy of that would sign you out", path.display()));
        return Err(
            error.hint("leave it out: `coppice run` gives Claude Code and Codex their logins without that token")
        );
    }
    Ok(())
}

/// In the surroundings of `base`. `resolve` gives what a path leads to, unless the branch doesn't see it.
fn asked_for(
    base: &Policy,
    given: Permissions,
    resolve: impl Fn(&Path, Role) -> Result<Option<PathBuf>>,
    caller: &dyn Caller,
) -> Result<Asked> {
    let Permissions { read_only, writable, hidden, hosts, memory, pids, gates, reviews, .. } = file::read_in(given)?;
    let (project, hosts) = (base.project.path(), hosts.unwrap_or_else(|| base.hosts.clone()));
    if read_only.len() + writable.len() + hidden.len() + hosts.len() > MAX_RULES {
        bail!(Error::invalid(format!("a policy can name at most {MAX_RULES} paths and hosts")));
    }
    let home = if base.image.is_some() { base.env.get("HOME") } else { base.home.as_ref() };
    let place = |path: &OsText| {
        let in_home = path.path().strip_prefix("~").ok().zip(home).map(|(rest, home)| home.path().join(rest));
        in_home.unwrap_or_else(|| base.start().join(path))
    };
    let named = read_only.iter().chain(&writable).map(place).collect();
    let resolve_all = |paths: Vec<OsText>, what: Role| -> Result<Vec<OsText>> {
        let mut resolved = Vec::new();
        for path in paths {
            if path.is_empty() {
                bail!(Error::invalid(format!("{what} is empty")));
            }
            let Some(path) = resolve(&place(&path), what)? else { continue };
            if is_system(&path) {
                bail!(Error::invalid(format!(
                    "{what} {} is part of the system, of which a branch has its own",
                    path.display()
                )));
            }
            if what != Role::Hidden && !path.starts_with(project) {
                check_has_no_refresh_token(&path)?;
            }
            resolved.push(path.into());
        }
        resolved.sort();
        resolved.dedup();
        Ok(resolved)
    };
    let (mut read_only, hidden) = (resolve_all(read_only, Role::ReadOnly)?, resolve_all(hidden, Role::Hidden)?);
    let writable = resolve_all(writable, Role::Writable)?;
    if let Some(path) = hidden.iter().find(|path| project.starts_with(path)) {
        bail!(Error::invalid(format!("cannot hide {path}: the project is inside it")));
    }
    for path in &hidden {
        let stored =
            base.image.as_ref().and_then(|image| coppice_policy::VolumeMount::source_of(&image.mounts, path.path()));
        if let Some(stored) = stored.filter(|stored| stored != path.path()) {
            bail!(
                Error::invalid(format!("cannot hide {path}, which a volume shows"))
                    .hint(format!("hide {}", stored.display()))
            );
        }
    }
    if let Some(path) = writable
        .iter()
        .find(|path| read_only.contains(path) || hidden.iter().any(|hidden| path.path().starts_with(hidden)))
    {
        bail!(Error::invalid(format!("{path} is named as writable, and also as read-only or hidden")));
    }
    if writable.iter().any(|path| path.path().starts_with(project)) && !writable.contains(&base.project) {
        read_only.push(base.project.clone());
    }

    let hosts = checked_hosts(hosts)?;
    gates.iter().try_for_each(|hook| check_hook(hook, "gate"))?;
    reviews.iter().try_for_each(|hook| check_hook(hook, "review"))?;
    check_limits(memory, pids, caller)?;
    let mut policy = base.clone();
    (policy.access.read_only, policy.access.writable) = (read_only, writable.clone());
    policy.access = policy.access.shared_with(&Access::default());
    (policy.hidden, policy.hosts, policy.memory, policy.pids) = (hidden, hosts, memory, pids);
    (policy.gates, policy.reviews) = (gates, reviews);
    Ok(Asked { policy, writable, named })
}

fn check_limits(memory: Option<u64>, pids: Option<u32>, caller: &dyn Caller) -> Result<()> {
    if let Some(bytes) = memory {
        if bytes < LEAST_MEMORY {
            bail!(Error::invalid(format!(
                "a memory limit of {bytes} bytes is below the least, {} MiB",
                LEAST_MEMORY >> 20
            )));
        }
        if !Cgroups::can_limit_memory() {
            caller.warn(format!("with no memory cgroup to use, --memory is enforced by {MEMORY_WATCH}, a moment late"));
        }
    }
    if let Some(most) = pids {
        if !PIDS.contains(&most) {
            bail!(Error::invalid(format!("a limit of {most} pids is not from {} to {}", PIDS.start(), PIDS.end())));
        }
        if !Cgroups::can_limit_pids() {
            check_pid_max()?;
        }
    }
    Ok(())
}

pub fn project_at(store: &Home, dir: &OsText) -> Result<PathBuf> {
    let project = existing(dir.path(), "the project folder")?;
    if !project.is_dir() {
        bail!(Error::invalid(format!("the project {dir} is not a folder")));
    }
    store.check_apart_from(&project)?;
    if is_system(&project) {
        bail!(Error::invalid(format!(
            "the project {} is part of the system, not a folder of files",
            project.display()
        )));
    }
    Ok(project)
}

pub fn empty_project_at(dir: &OsText) -> Result<PathBuf> {
    let is_plain = dir.path().components().skip(1).all(|part| matches!(part, std::path::Component::Normal(_)));
    if !(dir.path().is_absolute() && dir.path().parent().is_some() && is_plain) || is_system(dir.path()) {
        bail!(Error::invalid(format!("a project can't be at {dir}")));
    }
    Ok(dir.path().canonicalize().unwrap_or_else(|_| dir.path().components().collect()))
}

/// Notes where a store is, so that the branches of this user's other stores can't read it.
pub fn keep_private(store: &Path, home: Option<&Path>, caller: &dyn Caller) {
    if let Err(error) = note_store(store, home) {
        caller.warn(format!("the branches of another store could read {}: {error}", store.display()));
    }
}

/// Works out a new history's policy. `start` is its folder, unless it has only its image.
pub fn beginning(
    store: &Store,
    folder: &Home,
    (request, agent): (Create, AgentRequest),
    start: Option<PathBuf>,
    unpacked: Option<(String, Composed)>,
    caller: &dyn Caller,
) -> Result<FirstPolicy> {
    let (is_bare, is_empty) = (start.is_none(), request.is_empty);
    let start = start.unwrap_or_default();
    let env: BTreeMap<_, _> = request.inherited.into_iter().chain(request.env.clone()).collect();
    if let Some((name, _)) =
        env.iter().find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.bytes().contains(&0))
    {
        bail!(Error::invalid(format!("{name:?} can't be an environment variable")));
    }
    let home = request.home.as_ref().and_then(|home| home.path().canonicalize().ok());
    let home = home.filter(|home| home.is_dir() && !is_system(home) && !home.starts_with(store.folder()));
    let top = (request.whole_repository && !is_bare).then(|| git::repository_around(&start, home.as_deref()));
    let project = top.flatten().filter(|top| folder.check_apart_from(top).is_ok()).unwrap_or(start.clone());
    // Of the host's scratch folders a branch sees only the project and the home folder.
    let is_seen = |path: &PathBuf| {
        let is_private =
            ["/tmp", "/run", "/dev/shm"].iter().any(|folder| path.starts_with(folder) && path != Path::new(folder));
        !is_private
            || project.starts_with(path)
            || path.starts_with(&project)
            || home.as_ref().is_some_and(|home| path.starts_with(home))
    };
    let mut base = Policy::default();
    (base.project, base.home) = (project.clone().into(), home.clone().map(Into::into));
    base.subfolder = (start != project).then(|| start.clone().into());
    (base.env, base.umask, base.host) = (env, request.umask.unwrap_or(0o022) & 0o777, this_host());
    if let Some((asked, unpacked)) = request.image.as_ref().zip(unpacked) {
        base = on_image(store, base, asked, unpacked, request.env)?;
    }
    let resolve = |path: &Path, what: Role| match &base.image {
        None => Ok(Some(existing(path, what)?).filter(is_seen)),
        Some(image) => match (existing(path, what), directory::follow(store, image.files, path)?) {
            (Ok(path), _) if image.has_folder && path.starts_with(&project) => Ok(Some(path)),
            (_, (path, found)) if found.is_some() || path.parent().is_none() => Ok(Some(path)),
            // What only the host has is out of reach anyway, unless the project is inside it.
            (on_host, _) => match on_host? {
                path if image.has_folder && project.starts_with(&path) => Ok(Some(path)),
                path if what == Role::Writable => bail!(Error::not_found(format!(
                    "{what} {} is neither in the image nor in the project",
                    path.display()
                ))),
                _ => Ok(None),
            },
        },
    };
    let Asked { mut policy, writable, named } = asked_for(&base, request.permissions, resolve, caller)?;
    keep_private(store.folder(), home.as_deref(), caller);
    let prepared = prepare(store, &policy, None, agent, caller)?;
    let hints = Hints {
        setup: prepared.as_ref().map(|prepared| &prepared.setup),
        project: &project,
        start: &start,
        home: home.as_deref(),
        env: &policy.env,
        store: store.folder(),
        private: &request.private,
        hidden: &policy.hidden,
        asked: &named,
        program: &request.program,
    };
    let home::Surveyed { view, seeds, repositories, warnings } = match &policy.image {
        None => home::survey(hints),
        Some(image) if image.has_folder => home::survey_project(hints),
        Some(_) => Default::default(),
    };
    warnings.into_iter().for_each(|warning| caller.warn(warning));
    if policy.access.is_read_only(&project.join(".git")) {
        policy.access.read_only.extend(repositories.iter().cloned());
    }
    policy.repositories = repositories;
    let visibility = view.visibility();
    policy.view = policy.image.is_none().then_some(view);
    for path in writable {
        if !Layout::plan(&policy, store.folder())?.captures(path.path()) {
            if !path
                .path()
                .metadata()
                .is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
            {
                bail!(Error::invalid(format!(
                    "cannot make {path} writable: outside the project and the home folder, only a folder of your own can be"
                )));
            }
            policy.volumes.push(path);
        }
    }
    // An image's programs may have names for the branch itself, which a proxy would take for others'.
    let has_proxy = policy.image.is_none() || !policy.hosts.is_empty() && policy.services().is_empty();
    for (name, value) in proxy_env::environment(&policy.hosts).filter(|_| has_proxy) {
        policy.env.entry(name.to_owned()).or_insert(value.into());
    }
    Ok(FirstPolicy { is_empty, policy, visibility, seeds, prepared })
}

/// What is private in a folder that is taken in for a history's project.
pub fn visibility_in(store: &Store, folder: &Path, policy: &Policy) -> Visibility {
    if policy.view.is_some() && folder == policy.project.path() {
        return policy.visibility();
    }
    let (env, home, store) = (&BTreeMap::new(), policy.home.as_ref().map(OsText::path), store.folder());
    let hints = Hints { project: folder, start: folder, ..Hints::of_user(home, env, store) };
    home::survey_project(hints).view.visibility()
}
