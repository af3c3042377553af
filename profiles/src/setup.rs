//! Works out what a profile means for one user and one run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_policy::HostRule;
use coppice_trace::{Id, OsText};
use indexmap::IndexMap;
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::catalog::Entry;
use crate::document::{self, Node, Patterns, Syntax};
use crate::login::Login;
use crate::places::{Places, Source, Variables};
use crate::profile::{Arguments, Condition, Profile, Settings, Transcripts};
use crate::secrets;

/// All that a setup depends on, beside the user's files.
pub struct Circumstances<'a> {
    pub program: &'a [OsText],
    pub has_terminal: bool,
    /// The user's home folder and environment.
    pub home: &'a Path,
    pub variables: &'a Variables,
    /// The home folder in the branch, if the agent is to get none of the user's files, as on an image.
    pub other_home: Option<&'a Path>,
    /// The branch's own variables.
    pub env: &'a BTreeMap<String, OsText>,
    /// The folder that it starts in, and then the repositories that this belongs to.
    pub projects: &'a [&'a Path],
    /// The gateway's root, and what stands for a key there.
    pub gateway: &'a str,
    pub placeholder: &'a str,
    pub has_upstream: bool,
    /// Whether that takes every request, so that no server of the agent's settings counts.
    pub upstream_takes_all: bool,
    /// Whether the client has a key for the upstream of this name.
    pub has_key: &'a dyn Fn(&str) -> bool,
    /// Whether a login may be used, given the upstream that the agent's settings name.
    pub may_log_in: &'a dyn Fn(&Login, Option<&str>) -> bool,
    /// A file's text, if the branch has its own already.
    pub own_file: &'a dyn Fn(&Path) -> Result<Option<String>>,
}

/// The part of a setup that stays with the agent, in each of its steps.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Applied {
    /// False for an agent that has no profile.
    pub is_chosen: bool,
    /// None takes a variable away that the gateway would set.
    pub env: BTreeMap<String, Option<String>>,
    pub masks: Vec<String>,
    pub quiet_hosts: Vec<HostRule>,
    pub shared_hosts: Vec<HostRule>,
    /// Where to find the key of each upstream whenever the agent is set going.
    pub keys: BTreeMap<String, Source>,
    /// The places that could have named those upstreams.
    pub servers: Vec<SeenServer>,
    pub login: Option<Login>,
}

/// What a place in the agent's settings said of a server when the run began.
#[derive(Clone, Serialize, Deserialize)]
pub struct SeenServer {
    name: String,
    place: Source,
    /// A hash of its values, since a URL can hold a secret.
    digest: Id,
}

fn digest_of(values: &[String]) -> Id {
    Id::of(values.join(" ").as_bytes())
}

impl Applied {
    /// The key of that upstream as it is now. It is an error if the settings have moved to another server, whose key it then is.
    pub fn read_key(&self, name: &str, variables: &Variables) -> Result<Option<String>> {
        for SeenServer { place, digest, .. } in self.servers.iter().filter(|server| server.name == name) {
            ensure!(
                digest_of(&Vec::from_iter(place.values(variables)?)) == *digest,
                "{place} has changed since this run began, so the key beside it isn't sent; export {} for the run's server",
                key_variable(name)
            );
        }
        self.keys.get(name).map_or(Ok(None), |source| source.read(variables))
    }
}

#[derive(Default)]
pub struct Setup {
    pub applied: Applied,
    /// With the arguments that the profile adds.
    pub program: Vec<OsText>,
    /// The upstreams that the agent's own settings name.
    pub upstream: Option<String>,
    /// The copies of its settings.
    pub files: BTreeMap<PathBuf, String>,
    /// Those of them that come from the user's.
    pub copied: Vec<PathBuf>,
    /// Its own folders, which are private but for what is shown.
    pub folders: Vec<PathBuf>,
    pub shown: Vec<PathBuf>,
    /// The words of its settings' commands that may be programs.
    pub programs: Vec<PathBuf>,
    /// The files that have its login and its keys.
    pub credentials: Vec<PathBuf>,
    /// Such as "your Claude subscription".
    pub credential: Option<String>,
    /// Whether it has a login, from its file or from a variable of the branch's.
    pub has_login: bool,
    /// The keys of the secrets that its copies lack.
    pub left_out: Vec<String>,
    pub warnings: Vec<String>,
    /// The place and the value of a setting that names a server which the gateway can't find by itself.
    pub unknown_server: Option<(Source, String)>,
}

fn has_any(program: &[OsText], words: &[String]) -> bool {
    let is_it =
        |given: &str, word: &str| given.strip_prefix(word).is_some_and(|rest| rest.is_empty() || rest.starts_with('='));
    program.iter().skip(1).filter_map(|given| given.to_str()).any(|given| words.iter().any(|word| is_it(given, word)))
}

fn fits_any(patterns: &[String], value: &str) -> bool {
    let regex = |pattern: &String| Regex::new(&format!("^{}$", regex::escape(pattern).replace(r"\*", ".*")));
    patterns.iter().flat_map(regex).any(|regex| regex.is_match(value))
}

fn key_variable(upstream: &str) -> String {
    format!("{}_API_KEY", upstream.to_uppercase())
}

/// The NAME of `$NAME`, `${NAME}` or `{env:NAME}`, or a bare one such as `MY_KEY`.
fn variable_named_by(value: &str) -> Option<&str> {
    let braced = ["${", "{env:"].iter().find_map(|start| value.strip_prefix(start)?.strip_suffix('}'));
    let is_bare = value.contains('_') && value.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
    braced.or(value.strip_prefix('$')).or(is_bare.then_some(value))
}

impl Profile {
    /// The transcripts of an agent that starts in that folder, if it keeps any.
    pub fn transcripts(&self, home: &Path, start: &Path, variables: &Variables) -> Option<Transcripts> {
        let folder = Places::new(self, home, start, variables).path(&self.transcripts.folder).ok()?;
        Some(Transcripts { folder: folder.to_string_lossy().into(), ..self.transcripts.clone() })
    }
}

impl Entry {
    pub fn set_up(&self, given: &Circumstances) -> Result<Setup> {
        let profile = &self.profile;
        let own_variables =
            Variables::from_iter(given.env.iter().map(|(name, value)| (name.clone(), value.to_string())));
        let mut variables = given.variables.clone();
        // Another store's history has no say about where the user's settings are.
        variables.extend(own_variables.clone().into_iter().filter(|_| given.other_home.is_none()));
        let on_host = Places::new(profile, given.home, given.projects[0], &variables);
        let places = given
            .other_home
            .map_or(on_host.clone(), |home| Places::new(profile, home, given.projects[0], &own_variables));
        let places = places.with("gateway", given.gateway).with("placeholder", given.placeholder);

        let mut planner = Planner { profile, given, on_host, places, setup: Setup::default() };
        planner.plan().with_context(|| format!("cannot set up {} by the profile {}", profile.title, self.name))?;
        Ok(planner.setup)
    }
}

struct Planner<'a> {
    profile: &'a Profile,
    given: &'a Circumstances<'a>,
    on_host: Places,
    /// In the branch.
    places: Places,
    setup: Setup,
}

impl Planner<'_> {
    fn plan(&mut self) -> Result<()> {
        let (profile, given) = (self.profile, self.given);
        (self.setup.applied.masks, self.setup.applied.quiet_hosts) =
            (profile.masks.clone(), profile.quiet_hosts.clone());
        self.setup.applied.is_chosen = true;
        self.setup.applied.shared_hosts.clone_from(&profile.shared_hosts);
        self.add_variables();
        if !given.upstream_takes_all {
            self.find_servers()?;
            self.setup.unknown_server.take_if(|_| given.has_upstream);
        }
        self.find_keys()?;
        self.find_login()?;
        self.copy_settings()?;
        self.add_arguments();
        if given.other_home.is_none() {
            let transcripts = Some(&profile.transcripts).filter(|it| has_any(given.program, &it.resumed_by));
            let shown = profile.shown.iter().chain(transcripts.map(|it| &it.folder));
            self.setup.shown.extend(shown.map(|path| self.places.path(path)).collect::<Result<Vec<_>>>()?);
            self.setup.folders.clone_from(&self.places.folders);
        }
        Ok(())
    }

    fn add_arguments(&mut self) {
        let mut program = self.given.program.to_vec();
        for Arguments { add, after, unless, unless_warned, replace, warning } in &self.profile.arguments {
            if *unless_warned && !self.setup.warnings.is_empty() {
                continue;
            }
            let is_named = |word: &OsText| after.is_empty() || after.iter().any(|it| word.to_str() == Some(it));
            if let Some(place) = program.iter().position(is_named).filter(|_| !has_any(self.given.program, unless)) {
                program.splice(place + 1..place + 1, add.iter().map(|word| self.places.fill(word).into()));
                for word in &mut program[place + 1..] {
                    *word =
                        word.to_str().and_then(|old| replace.get(old)).map_or(word.clone(), |new| new.clone().into());
                }
                self.setup.warnings.extend(warning.clone());
            }
        }
        self.setup.program = program;
    }

    fn add_variables(&mut self) {
        let is_listed = |name: &str| {
            self.profile.pass.iter().any(|it| it.strip_suffix('*').map_or(it == name, |start| name.starts_with(start)))
        };
        let listed = self.given.variables.iter().filter(|(name, _)| is_listed(name));
        let mut passed = Node::Table(listed.map(|(name, value)| (name.clone(), Node::Text(value.clone()))).collect());
        secrets::remove(&mut passed, Patterns { all: &[], projects: &[] });
        let passed = passed.entries().filter_map(|(name, value)| Some((name.clone(), value.text()?)));
        let own = self.profile.env.iter().map(|(name, value)| (name.clone(), self.places.fill(value)));
        let all = passed.chain(self.places.moved_by.clone()).chain(own);
        self.setup.applied.env = all.map(|(name, value)| (name, Some(value))).collect();
    }

    /// Where the key is, if there is one. A setting may name a variable that has it, or a command, which isn't run.
    fn locate_key(&self, source: &Source) -> Result<Option<Source>> {
        let source = self.on_host.source(source)?;
        let Some(value) = source.read(self.given.variables)? else { return Ok(None) };
        let Some(variable) = variable_named_by(&value) else {
            return Ok(Some(source).filter(|_| !value.starts_with(['!', '{']) && value != self.given.placeholder));
        };
        let named = Source::Variable { variable: variable.to_owned() };
        Ok(named.read(self.given.variables)?.filter(|_| !self.is_the_projects(&source)).map(|_| named))
    }

    /// Whether a source is a file of the project. That may have come with a clone, so it can't pick among the user's
    /// variables.
    fn is_the_projects(&self, source: &Source) -> bool {
        matches!(source, Source::File { file, .. } if self.given.projects.iter().any(|it| Path::new(file).starts_with(it)))
    }

    fn has_server(&self, name: &str) -> bool {
        let mut named = self.setup.upstream.iter().flat_map(|all| all.split(' '));
        self.given.has_upstream || named.any(|it| it.split('=').next() == Some(name))
    }

    fn find_servers(&mut self) -> Result<()> {
        let mut found = BTreeMap::new();
        for server in self.profile.servers.iter().filter(|server| !has_any(self.given.program, &server.unless)) {
            let source = self.on_host.source(&server.from)?;
            let mut values = Vec::from_iter(source.values(self.given.variables)?);
            if let Some(name) = server.name.as_ref().filter(|_| matches!(source, Source::File { .. })) {
                let seen = SeenServer { name: name.clone(), place: source.clone(), digest: digest_of(&values) };
                self.setup.applied.servers.push(seen);
            }
            for value in values.iter_mut().filter(|_| !self.is_the_projects(&source)) {
                let named = variable_named_by(value).and_then(|name| self.given.variables.get(name));
                *value = named.unwrap_or(value).clone();
            }
            // A recipe may have pointed the agent at the gateway by hand.
            values.retain(|value| !value.starts_with(self.given.gateway));
            let counts = |value: &String| {
                server.only.as_ref().is_none_or(|only| fits_any(only, value)) && !fits_any(&server.except, value)
            };
            match (&values[..], &server.name) {
                _ if !values.iter().any(counts) => {}
                ([url], Some(name)) => drop(found.entry(name).or_insert(url.clone())),
                _ => self.setup.unknown_server = Some((source, values.join(" and "))),
            }
        }
        let named = Vec::from_iter(found.iter().map(|(name, url)| format!("{name}={url}")));
        self.setup.upstream = (!named.is_empty()).then(|| named.join(" "));
        Ok(())
    }

    /// The first place of each name that has a key counts. A variable `NAME_API_KEY` is the client's own key.
    fn find_keys(&mut self) -> Result<()> {
        let mut found = IndexMap::new();
        for key in &self.profile.keys {
            let usual = key_variable(&key.name);
            if let Source::File { file, .. } = self.on_host.source(&key.from)? {
                self.setup.credentials.push(file.into());
            }
            if found.contains_key(&key.name) || key.needs_server && !self.has_server(&key.name) {
                continue;
            }
            if key.from == (Source::Variable { variable: usual.clone() }) {
                found.extend((self.given.has_key)(&key.name).then(|| (&key.name, format!("your {usual}"))));
            } else if let Some(source) = self.locate_key(&key.from)? {
                found.insert(&key.name, format!("your key from {source}"));
                self.setup.applied.keys.insert(key.name.clone(), source);
                if let Some(variable) = &key.placeholder {
                    self.setup
                        .applied
                        .env
                        .extend([(usual, None), (variable.clone(), Some(self.given.placeholder.to_owned()))]);
                }
            }
        }
        // With no key and no server the placeholders stay, so that the gateway can say what is missing.
        if self.profile.picks_by_key && (!found.is_empty() || self.setup.upstream.is_some()) {
            for key in self.profile.keys.iter().filter(|key| !found.contains_key(&key.name)) {
                if !self.has_server(&key.name) {
                    self.setup.applied.env.insert(key_variable(&key.name), None);
                }
            }
        }
        self.setup.credential = found.into_values().reduce(|all, next| format!("{all} and {next}"));
        Ok(())
    }

    fn find_login(&mut self) -> Result<()> {
        let Some(file) = &self.profile.login else { return Ok(()) };
        let login = Login::new(file, &self.on_host)?;
        self.setup.credentials.push(login.file.clone());
        let has_key = (self.given.has_key)(&file.name) || self.setup.applied.keys.contains_key(&file.name);
        let is_in_variable = file.variable.as_ref().is_some_and(|name| self.given.env.contains_key(name));
        let is_usable = self.given.other_home.is_none()
            && !(has_key && file.yields_to_key)
            && (self.given.may_log_in)(&login, self.setup.upstream.as_deref());
        if is_in_variable || is_usable && login.read()?.is_some() {
            // A placeholder would outrank the login.
            self.setup.applied.env.insert(key_variable(&file.name), None);
            (self.setup.credential, self.setup.has_login) = (Some(format!("your {}", file.title)), true);
            self.setup.applied.login = Some(login.in_variable(file.variable.clone().filter(|_| is_in_variable)));
        }
        Ok(())
    }

    fn copy_settings(&mut self) -> Result<()> {
        let mut documents = BTreeMap::new();
        for settings in &self.profile.settings {
            let path = self.places.path(&settings.file)?;
            let mut is_due = match settings.when {
                None => true,
                Some(Condition::Login) => self.setup.has_login,
                Some(Condition::NoLogin) => !self.setup.has_login,
                Some(Condition::Headless) => {
                    !self.given.has_terminal || has_any(self.given.program, &self.profile.headless)
                }
            };
            if is_due && !documents.contains_key(&path) {
                documents.insert(path.clone(), self.read_settings(&path, settings)?);
            }
            for source in &settings.without {
                is_due &= self.on_host.source(source)?.read(self.given.variables)?.is_none();
            }
            let Some(document) = documents.get_mut(&path) else { continue };
            let has = |(at, value): (&String, &Node)| document.as_ref().and_then(|it| it.get(at)) == Some(value);
            let is_offered = |name: &String| self.setup.applied.env.get(&key_variable(name)) != Some(&None);
            if is_due && settings.offered.iter().all(is_offered) && settings.having.iter().all(has) {
                self.edit(document, settings);
                self.setup.warnings.extend(settings.warning.clone());
            }
        }
        for (path, document) in documents {
            if let Some(document) = document {
                self.setup.files.insert(path.clone(), Syntax::of(&path).print(&document)?);
            }
        }
        Ok(())
    }

    /// The branch's own file, or else the user's without its secrets. `first` is the first entry for it.
    fn read_settings(&mut self, path: &Path, first: &Settings) -> Result<Option<Node>> {
        if let Some(text) = (self.given.own_file)(path)? {
            let parsed = Syntax::of(path).parse(&text);
            return parsed.map(Some).with_context(|| format!("cannot read {} in the branch", path.display()));
        }
        let Some(mut document) = self.given.other_home.map_or_else(|| document::read(path), |_| Ok(None))? else {
            return Ok(None);
        };
        self.setup.copied.push(path.to_owned());
        let patterns = |all| Patterns { all, projects: self.given.projects };
        let is_kept = |keys: &[&str]| first.keep.as_ref().is_none_or(|keep| patterns(keep).matches(keys));
        document.retain(&mut |keys, _| is_kept(keys) && !patterns(&first.remove).matches(keys));
        self.setup.left_out.extend(secrets::remove(&mut document, patterns(&first.verbatim)));

        let home = self.given.home.to_string_lossy();
        document.retain(&mut |keys, node| {
            let texts = node.texts().into_iter().filter(|_| patterns(&first.commands).matches(keys));
            let words =
                texts.flat_map(|text| text.split_whitespace().chain([text])).map(|word| word.replace(['"', '\''], ""));
            let place = |word: String| match ["~/", "$HOME/", "${HOME}/"].iter().find_map(|it| word.strip_prefix(it)) {
                Some(rest) => format!("{home}/{rest}"),
                None => word,
            };
            self.setup.programs.extend(words.map(place).map(PathBuf::from).filter(|path| path.is_absolute()));
            let has_paths = patterns(&first.paths).matches(keys);
            for text in node.texts().into_iter().filter(|_| has_paths) {
                // `{file:PATH}` starts at the settings' own folder.
                let named = match text.strip_prefix("{file:").and_then(|rest| rest.strip_suffix('}')) {
                    Some(included) => path.with_file_name(place(included.trim_start_matches("./").to_owned())),
                    None => place(text.to_owned()).into(),
                };
                self.setup.shown.extend(named.is_absolute().then_some(named));
            }
            // Any other file that is included may be a secret, and the agent doesn't start if one is missing.
            let is_kept = has_paths || !node.texts().iter().any(|text| text.contains("{file:"));
            self.setup.left_out.extend((!is_kept).then(|| keys.join(".")));
            is_kept
        });
        Ok(Some(document))
    }

    fn edit(&self, document: &mut Option<Node>, settings: &Settings) {
        if let Some(document) = document {
            let removed = Patterns { all: &settings.remove, projects: self.given.projects };
            document.retain(&mut |keys, _| !removed.matches(keys));
        }
        for (values, overrides) in [(&settings.default, false), (&settings.set, true)] {
            let Some(values) = values else { continue };
            let Some(at) = &settings.each else {
                let filled = values.map_texts(&|text| self.places.fill(text));
                document.get_or_insert_with(Node::empty).merge(&filled, overrides);
                continue;
            };
            let Some(Node::Table(root)) = document else { continue };
            let Some(Node::Table(providers)) = root.get_mut(at) else { continue };
            for (name, provider) in providers {
                let name = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                let places = self.places.clone().with("each", &name);
                // A recipe may have pointed it at the gateway by hand.
                let is_pointed = provider.texts().iter().any(|text| text.starts_with(self.given.gateway));
                provider.merge(&values.map_texts(&|text| places.fill(text)), overrides && !is_pointed);
            }
        }
    }
}
