//! Chooses an agent's profile, and puts what that sets up into a step's files.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coppice_machine::{Caller, GATEWAY_ADDRESS, login_path};
use coppice_policy::Policy;
use coppice_profiles::{Catalog, Circumstances, Entry, Login, Setup};
use coppice_protocols::upstream::{PLACEHOLDER_KEY, Upstreams, check_upstream, joined};
use coppice_runtime::Error;
use coppice_runtime::api::Create;
use coppice_trace::{Content, Id, Kind, Meta, Node, OsText, Store, Writer, directory};

const MAX_NAMED: usize = 5;

/// All of a request that its agent's profile depends on.
#[derive(Clone)]
pub struct AgentRequest {
    name: String,
    program: Vec<OsText>,
    profile: Option<String>,
    no_profile: bool,
    home: Option<OsText>,
    upstream: Option<String>,
    has_terminal: bool,
    /// Otherwise the history is only shown what the agent will need.
    starts_now: bool,
}

pub struct Prepared {
    /// The profile's.
    pub name: String,
    title: String,
    branch: String,
    pub setup: Setup,
}

fn invalid(error: anyhow::Error) -> Error {
    Error::invalid(format!("{error:#}"))
}

pub fn catalog_of(home: &Path, caller: &dyn Caller) -> Result<Catalog, Error> {
    Catalog::of(home, &caller.variables()).map_err(invalid)
}

impl AgentRequest {
    pub fn new(request: &Create, upstream: Option<String>, has_terminal: bool) -> Self {
        Self { upstream, has_terminal, starts_now: true, ..Self::for_later(request) }
    }

    pub fn for_later(Create { name, program, profile, no_profile, home, .. }: &Create) -> Self {
        let (name, program, profile, home) = (name.clone(), program.clone(), profile.clone(), home.clone());
        Self {
            name,
            program,
            profile,
            no_profile: *no_profile,
            home,
            upstream: None,
            has_terminal: false,
            starts_now: false,
        }
    }

    /// With the user's home folder.
    fn entry(&self, caller: &dyn Caller) -> Result<Option<(Entry, &Path)>> {
        let is_wanted = !self.no_profile && (self.profile.is_some() || !self.program.is_empty());
        let Some(home) = self.home.as_ref().map(OsText::path).filter(|_| is_wanted) else { return Ok(None) };
        let catalog = catalog_of(home, caller)?;
        let entry = match &self.profile {
            None => catalog.for_program(self.program[0].path()),
            Some(name) => Some(catalog.named(name).ok_or_else(|| {
                Error::not_found(format!("there is no profile {name:?}")).hint("`coppice profiles` lists them")
            })?),
        };
        Ok(entry.map(|entry| (entry.clone(), home)))
    }

    pub fn masks(&self, caller: &dyn Caller) -> Result<Vec<String>> {
        Ok(self.entry(caller)?.map(|(entry, _)| entry.profile.masks).unwrap_or_default())
    }
}

/// The main work tree of the repository that a linked one belongs to, where agents keep their trust for both.
fn main_work_tree(project: &Path) -> Option<PathBuf> {
    let named = project.join(".git").is_file().then(|| std::fs::read_to_string(project.join(".git")).ok())??;
    Some(project.join(named.trim().strip_prefix("gitdir: ")?.split_once("/.git/worktrees/")?.0))
}

/// None if the agent has no profile. `files` are those of the step that it starts on, unless that is a new history's.
pub fn prepare(
    store: &Store,
    policy: &Policy,
    files: Option<Id>,
    request: AgentRequest,
    caller: &dyn Caller,
) -> Result<Option<Prepared>> {
    let Some((entry, home)) = request.entry(caller)? else { return Ok(None) };
    let home = home.canonicalize().unwrap_or(home.to_owned());
    let own_home = policy.env.get("HOME").map_or(Path::new("/"), OsText::path);
    // An image, or a history from another store, could have any program under that name.
    let is_foreign = policy.hook_env.is_some() || own_home.canonicalize().ok().as_ref() != Some(&home);
    let (keys, main) = (caller.keys(), main_work_tree(policy.project.path()));
    let all_upstreams = |named: Option<&str>| {
        request.upstream.as_deref().map(|given| joined(named, given)).or(named.map(str::to_owned))
    };
    let may_log_in = |login: &Login, named: Option<&str>| {
        let upstreams = Upstreams::parse(all_upstreams(named).as_deref());
        upstreams.is_ok_and(|upstreams| upstreams.may_have_login(&login.name, &login.server))
    };
    let own_file = |path: &Path| {
        let Some(tree) = files.or(policy.image.as_ref().map(|image| image.files)) else { return Ok(None) };
        let content = directory::follow(store, tree, path)?.1.and_then(|node| node.content());
        Ok(content.map(|content| content.read(store)).transpose()?.map(String::from_utf8).transpose()?)
    };
    let given = Circumstances {
        program: &request.program,
        has_terminal: request.has_terminal,
        home: &home,
        variables: &caller.variables(),
        other_home: is_foreign.then_some(own_home),
        env: &policy.env,
        projects: &Vec::from_iter([policy.workdir()].into_iter().chain(main.as_deref())),
        gateway: &format!("http://{GATEWAY_ADDRESS}"),
        placeholder: PLACEHOLDER_KEY,
        has_upstream: request.upstream.is_some() || !request.starts_now,
        upstream_takes_all: Upstreams::parse(request.upstream.as_deref())?.takes_all() || !request.starts_now,
        has_key: &|name| keys.get(name).is_some(),
        may_log_in: &may_log_in,
        own_file: &own_file,
    };
    let mend = "mend that, or start it with --no-profile";
    let mut setup = entry.set_up(&given).map_err(|error| invalid(error).hint(mend))?;
    let title = Some(entry.profile.title).filter(|title| !title.is_empty()).unwrap_or(entry.name.clone());
    if let Some((place, value)) = &setup.unknown_server {
        let error = Error::conflict(format!(
            "{place} is {value:?}, so {title} would ask a server that the gateway doesn't know"
        ));
        bail!(error.hint("give its URL as --upstream NAME=URL, and export its key as NAME_API_KEY"));
    }
    let checked = setup.upstream.as_deref().map(check_upstream).transpose();
    setup.upstream =
        checked.map_err(|error| invalid(error.context(format!("the settings of {title} name a server"))).hint(mend))?;
    setup.upstream = setup.upstream.and_then(|named| all_upstreams(Some(&named)));
    Ok(Some(Prepared { name: entry.name, title, branch: request.name, setup }))
}

impl Prepared {
    /// Adds the copies of its settings and the link to its login, and tells the caller what was set up.
    pub fn add_to(&self, writer: &mut Writer, mut tree: Id, policy: &Policy, caller: &dyn Caller) -> Result<Id> {
        let own = coppice_trace::Owner::current();
        let meta = |mode| Meta { mode, uid: own.uid, gid: own.gid, ..Meta::default() }.owned_by(policy.user());
        let mut nodes = Vec::new();
        for (path, text) in &self.setup.files {
            let kind = Kind::File { content: Content::store(writer, text.as_bytes())?, link: None };
            nodes.push((path, Node { meta: meta(0o600), kind }));
        }
        let link = || Node { meta: meta(0o777), kind: Kind::Symlink(login_path().into()) };
        nodes.extend(
            self.setup.applied.login.iter().filter(|login| login.variable.is_none()).map(|login| (&login.file, link())),
        );
        let visibility = policy.visibility();
        for (path, node) in nodes {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else { continue };
            let place = directory::follow(writer, tree, folder)?.0.join(name);
            // Otherwise the user has asked for the file as it is, or for none.
            if (policy.view.is_none() || visibility.is_private(&place))
                && !policy.hides(&place)
                && !policy.is_in_project(&place)
            {
                tree = directory::graft(writer, tree, &place, node, &|_| meta(0o755))?;
            }
        }
        caller.remark(self.summary(policy));
        self.setup.warnings.iter().for_each(|warning| caller.warn(warning.clone()));
        Ok(tree)
    }

    fn summary(&self, policy: &Policy) -> String {
        let Setup { credential, upstream, shown, copied, left_out, .. } = &self.setup;
        let visibility = policy.visibility();
        let shown = shown.iter().filter(|path| path.canonicalize().is_ok_and(|real| !visibility.is_private(&real)));
        let mut parts =
            Vec::from_iter(copied.iter().chain(shown).filter_map(|path| Some(path.file_name()?.to_string_lossy())));
        parts.dedup();
        let mut line = format!("{} runs as {}", self.title, self.branch);
        line.extend(credential.iter().map(|credential| format!(", with {credential}")));
        line.extend(upstream.iter().map(|upstream| format!(", at {upstream}")));
        line += &if parts.is_empty() {
            ", on its default settings".to_owned()
        } else {
            format!(", and sees your {}", parts.join(", "))
        };
        if !left_out.is_empty() {
            let more = if left_out.len() > MAX_NAMED { " and more" } else { "" };
            let named = left_out[..left_out.len().min(MAX_NAMED)].join(", ");
            line += &format!("; secrets are left out of {named}{more}, and --env NAME passes one on");
        }
        line
    }
}
