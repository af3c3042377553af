//! The groups of options that several commands share.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use coppice_runtime::effect::Hook;
use coppice_runtime::model::{Budget, Order, Reply, ToolCall};
use coppice_runtime::{Error, HostRule, OsText, api, parse_duration, parse_size};
use serde_json::Value;

const MAX_POLICY_BYTES: u64 = 1 << 20;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("root").multiple(true))]
pub struct Options {
    /// The project folder; in a subfolder of a git repository, the project is the repository
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// Take in just that folder, even if it is a subfolder of a git repository
    #[arg(long, conflicts_with = "no_dir")]
    only_dir: bool,
    /// Set a variable in the branch; NAME alone passes on your own value
    #[arg(long, value_name = "NAME=VALUE", value_parser = variables())]
    env: Vec<(String, OsText)>,
    /// Take the root from an OCI layout, a `docker save` archive, a root folder or a registry, and not from the host
    #[arg(long, value_name = "SOURCE", group = "root")]
    image: Option<String>,
    /// Run this compose file's services in the branch; a further file adds to it
    #[arg(long, value_name = "FILE", group = "root")]
    compose: Vec<PathBuf>,
    /// The service that the branch's commands run in [default: main, which --image can supply]
    #[arg(long, value_name = "NAME", requires = "compose")]
    service: Option<String>,
    /// Take in no folder; the image's working directory is the project
    #[arg(long, requires = "root", conflicts_with = "dir")]
    no_dir: bool,
    /// Run as this user of the image [default: the image's own]
    #[arg(long, value_name = "USER[:GROUP]", requires = "root")]
    user: Option<String>,
    /// Start in this folder of the image [default: the image's own, or else the project]
    #[arg(long, value_name = "PATH", requires = "root")]
    workdir: Option<PathBuf>,
    #[command(flatten)]
    permissions: Permissions,
}

impl Options {
    pub fn create(self, name: String) -> Result<api::Create> {
        let mut request = api::Create::new(name, self.dir);
        request.whole_repository = !self.only_dir;
        request.env.extend(self.env);
        request.image = self.image.or((!self.compose.is_empty()).then(String::new)).map(api::Image::new);
        if let Some(image) = &mut request.image {
            let mut compose = api::Compose::default();
            (compose.files, compose.service) = (self.compose.into_iter().map(Into::into).collect(), self.service);
            compose.is_idle = !image.source.is_empty();
            image.compose = Some(compose).filter(|compose| !compose.files.is_empty());
            (image.user, image.workdir) = (self.user, self.workdir.map(Into::into));
        }
        if self.no_dir {
            request.dir = OsText::default();
        }
        request.permissions = self.permissions.read_paths(self.no_dir)?;
        Ok(request)
    }
}

#[derive(Args)]
pub struct Profile {
    /// Set the agent up by this profile [default: the one that names its program]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    /// Set the agent up by no profile
    #[arg(long, conflicts_with = "profile")]
    no_profile: bool,
}

impl Profile {
    pub fn for_branch(self, mut branch: api::Create) -> api::Create {
        (branch.profile, branch.no_profile) = (self.profile, self.no_profile);
        branch
    }
}

#[derive(Args)]
#[command(next_help_heading = "Permissions, which forks inherit and can only narrow")]
pub struct Permissions {
    /// Make a file or folder read-only; one in the home folder, which is private, is shown
    #[arg(long = "ro", value_name = "PATH")]
    read_only: Vec<PathBuf>,
    /// Leave a file or folder writable, and show it; if it is in the project, the rest of that is read-only
    #[arg(long = "rw", value_name = "PATH")]
    writable: Vec<PathBuf>,
    /// Keep a file or folder from the branch, and out of the store
    #[arg(long, value_name = "PATH")]
    hide: Vec<PathBuf>,
    /// Let it reach a name, an address, *.NAME or a registry such as pypi or npm. Each connection is recorded.
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<HostRule>,
    /// Give a fork none of its source's hosts
    #[arg(long, conflicts_with = "allow_host")]
    no_network: bool,
    /// The most memory that the branch, and each of its forks, may use
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The most processes and threads that the branch, and each of its forks, may have
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// Read read_only, writable, hidden, hosts, memory and pids from a TOML file
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Ask this host command about each command, tool call and connection; status 0 allows
    #[arg(long, value_name = "COMMAND")]
    gate: Vec<String>,
    /// Ask this host command about each step and its changes; any status but 0 undoes the step
    #[arg(long, value_name = "COMMAND")]
    review: Vec<String>,
    /// Refuse if a gate or review takes longer than this [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    verdict_timeout: Option<Duration>,
}

impl Permissions {
    pub fn read(self) -> Result<api::Permissions> {
        self.read_paths(false)
    }

    /// With `starts_at_project`, relative paths stay as they are: the current folder means nothing to a project in an image.
    pub fn read_paths(self, starts_at_project: bool) -> Result<api::Permissions> {
        let place = |path: PathBuf| if starts_at_project { Ok(path) } else { std::path::absolute(path) };
        let place_all =
            |paths: Vec<PathBuf>| -> Result<_> { paths.into_iter().map(|path| Ok(place(path)?.into())).collect() };
        let hooks = |commands: Vec<String>| {
            commands.into_iter().map(|command| hook(command, self.verdict_timeout)).collect::<Result<_>>()
        };
        let mut asked = api::Permissions::default();
        (asked.read_only, asked.writable, asked.hidden) =
            (place_all(self.read_only)?, place_all(self.writable)?, place_all(self.hide)?);
        asked.hosts = (self.no_network || !self.allow_host.is_empty()).then_some(self.allow_host);
        (asked.memory, asked.pids) = (self.memory, self.pids);
        (asked.gates, asked.reviews) = (hooks(self.gate)?, hooks(self.review)?);
        let read = |path: PathBuf| {
            let fault = |error| format!("cannot read the policy {}: {error}", path.display());
            policy_file(&path).map_err(|error| Error::invalid(fault(error)))
        };
        asked.file = self.policy.map(read).transpose()?;
        Ok(asked)
    }
}

fn policy_file(path: &Path) -> Result<api::PolicyFile> {
    let mut file = std::fs::File::open(path)?.take(MAX_POLICY_BYTES + 1);
    let text = coppice_agents::typed_text(&mut file);
    anyhow::ensure!(file.limit() > 0, "it is larger than {} MiB", MAX_POLICY_BYTES >> 20);
    Ok(api::PolicyFile::new(path.display().to_string(), text?))
}

pub fn milliseconds(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

/// A host command that is to run in the current folder.
pub fn hook(command: String, timeout: Option<Duration>) -> Result<Hook> {
    let mut hook = Hook::new(command, std::env::current_dir()?);
    hook.timeout_ms = timeout.map(milliseconds);
    Ok(hook)
}

#[derive(Args)]
#[command(next_help_heading = "Budget")]
pub struct Limits {
    /// Pause the run rather than ask the model more often than this
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    /// Pause the run once its calls have taken this many tokens, in and out
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// Pause the run after this long, such as 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_time: Option<Duration>,
}

impl Limits {
    pub fn budget(&self) -> Budget {
        Budget::new(self.max_steps, self.max_tokens, self.max_time.map(milliseconds))
    }
}

#[derive(Args)]
#[command(next_help_heading = "For a step of a run")]
pub struct Edits {
    /// Add a user's message to the request that the agent is waiting on
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    say: Vec<String>,
    /// Ask this model from here on
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    upstream: Upstream,
    #[command(flatten)]
    settings: Settings,
    /// Answer that request with this text, and don't ask the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    answer: Option<String>,
    /// Answer it with a call of this tool, such as 'bash={"command":"ls"}'
    #[arg(long, value_name = "TOOL=ARGUMENTS", value_parser = tool_call)]
    call: Vec<ToolCall>,
    #[command(flatten)]
    limits: Limits,
}

impl Edits {
    pub fn orders(self) -> Vec<Order> {
        let mut orders: Vec<_> = self.say.into_iter().map(|text| Order::Say { text }).collect();
        orders.extend(self.model.map(|name| Order::Model { name }));
        orders.extend(self.upstream.text().map(|url| Order::Upstream { url }));
        orders.extend(self.settings.order());
        if self.answer.is_some() || !self.call.is_empty() {
            orders.push(Order::Answer(Reply::new(self.answer.unwrap_or_default(), self.call)));
        }
        orders.extend(Some(self.limits.budget()).filter(|budget| *budget != Budget::default()).map(Order::Budget));
        orders
    }
}

#[derive(Args)]
pub struct Upstream {
    /// The model server's base URL, in place of its vendor's. Repeat it with names for several, such as anthropic=URL; a
    /// name's key is NAME_API_KEY
    #[arg(long = "upstream", id = "upstream", value_name = "[NAME=]URL")]
    all: Vec<String>,
}

impl From<Vec<String>> for Upstream {
    fn from(all: Vec<String>) -> Self {
        Self { all }
    }
}

impl Upstream {
    pub fn text(&self) -> Option<String> {
        (!self.all.is_empty()).then(|| self.all.join(" "))
    }
}

#[derive(Args)]
pub struct Settings {
    /// Set a field in each model request, such as temperature=1; null takes it out
    #[arg(long = "set", value_name = "FIELD=JSON", value_parser = setting)]
    fields: Vec<(String, Value)>,
}

impl Settings {
    pub fn fields(&self) -> BTreeMap<String, Value> {
        self.fields.iter().cloned().collect()
    }

    pub fn order(&self) -> Option<Order> {
        (!self.fields.is_empty()).then(|| Order::Settings { fields: self.fields(), protocol: None })
    }
}

/// Parses `FIELD=JSON`, in which a bare word needs no quotes.
fn setting(text: &str) -> Result<(String, Value), String> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected FIELD=JSON")?;
    let is_word = value.starts_with(char::is_alphabetic);
    let value = serde_json::from_str(value).or_else(|error| if is_word { Ok(value.into()) } else { Err(error) });
    Ok((name.to_owned(), value.map_err(|error| format!("the value is no JSON: {error}"))?))
}

/// Parses `TOOL=ARGUMENTS`. A free-form tool takes any text, but arguments that start like JSON must be JSON.
fn tool_call(text: &str) -> Result<ToolCall, String> {
    let (name, arguments) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected TOOL=ARGUMENTS")?;
    if arguments.trim_start().starts_with('{') {
        serde_json::from_str::<serde_json::Value>(arguments)
            .map_err(|error| format!("the arguments are no JSON: {error}"))?;
    }
    Ok(ToolCall { id: String::new(), name: name.to_owned(), arguments: arguments.to_owned() })
}

pub fn variables() -> impl TypedValueParser<Value = (String, OsText)> {
    OsStringValueParser::new().try_map(variable)
}

fn variable(text: OsString) -> Result<(String, OsText), String> {
    let mut parts = text.as_encoded_bytes().splitn(2, |byte| *byte == b'=');
    let name = parts.next().and_then(|name| std::str::from_utf8(name).ok()).filter(|name| !name.is_empty());
    let name = name.ok_or("expected NAME=VALUE")?;
    let value = parts.next().map(OsText::from_bytes).or_else(|| std::env::var_os(name).map(Into::into));
    Ok((name.to_owned(), value.ok_or_else(|| format!("expected NAME=VALUE, since {name} isn't set here"))?))
}
