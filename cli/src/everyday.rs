//! The commands around a day's work with one's own agent.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use coppice_runtime::effect::Reversibility;
use coppice_runtime::model::Order;
use coppice_runtime::{Client, Error, ErrorKind, HostRule, OsText, api};

use crate::arguments::Format;
use crate::implied::{self, Fit};
use crate::options::{Limits, Options, Profile, Settings, Upstream, hook, milliseconds, variables};
use crate::output::print;
use crate::render::{self, one_line};
use crate::terminal;
use crate::updates::{Updates, call};

#[derive(Args)]
pub struct Run {
    /// The new branch's name [default: made up, such as claude-1]
    name: Option<String>,
    #[command(flatten)]
    profile: Profile,
    #[command(flatten)]
    upstream: Upstream,
    /// Ask this model, in place of the one that the agent names
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    settings: Settings,
    /// Leave it running in the background
    #[arg(long, short)]
    detach: bool,
    /// Give it a terminal, even with --detach or if you have none
    #[arg(long, short)]
    terminal: bool,
    /// Don't sum the branch up when the agent exits
    #[arg(long, short)]
    quiet: bool,
    /// Add no cache marks to Anthropic requests that have none
    #[arg(long)]
    no_cache_marks: bool,
    /// Start on this revision's files, and its processes unless it has an agent
    #[arg(long, value_name = "REV", conflicts_with_all = ["dir", "env", "image"])]
    from: Option<String>,
    /// The agent and its arguments
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    limits: Limits,
}

impl Run {
    pub fn run(self, client: &Client) -> Result<u8> {
        if self.name.as_deref() == Some("") {
            bail!(Error::invalid("a branch's name can't be empty").hint("leave it out to have one made up"));
        }
        let branch = self.profile.for_branch(self.options.create(self.name.unwrap_or_default())?);
        let mut request = api::Run::new(branch, Vec::from_iter(self.program.into_iter().map(OsText::from)));
        request.from = self.from.map(|rev| implied::rev(client, Some(rev), Fit::Any)).transpose()?;
        (request.upstream, request.budget) = (self.upstream.text(), self.limits.budget());
        request.orders =
            self.model.map(|name| Order::Model { name }).into_iter().chain(self.settings.order()).collect();
        (request.detach, request.no_cache_marks) = (self.detach, self.no_cache_marks);
        take_leave(client, terminal::run(client, request, self.terminal)?, self.quiet)
    }
}

/// Tells the user who has left an agent how to go on, and gives the agent's status.
pub fn take_leave(client: &Client, (branch, ended): (String, api::Ended), is_quiet: bool) -> Result<u8> {
    let Some(status) = ended.status else {
        eprintln!("{branch} runs in the background; `coppice attach {branch}` joins it");
        return Ok(0);
    };
    // The agent's status is the command's, whatever becomes of the summary.
    match (!is_quiet).then(|| client.call(&api::Inspect::new(&branch))) {
        Some(Ok(it)) if it.changes.is_empty() && it.refused.is_empty() && !io::stderr().is_terminal() => {}
        Some(Ok(inspected)) => {
            let mut out = render::Out::plain(io::stderr().lock());
            // The agent may have left its last line open.
            drop(writeln!(out).and_then(|()| render::summary(&mut out, &inspected)));
        }
        Some(Err(error)) => eprintln!("warning: cannot sum {branch} up: {}", render::printable(&error.message)),
        None => {}
    }
    Ok(status as u8)
}

#[derive(Args)]
pub struct Exec {
    branch: String,
    /// A line for bash, quoted as one argument; or a program, if arguments follow
    command: Option<OsString>,
    /// The program's arguments, each as it is
    #[arg(value_name = "ARGUMENT", trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
    /// End the command after this long, with status 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// A host command that makes up for it, which a rollback past it runs
    #[arg(long, value_name = "COMMAND")]
    undo: Option<String>,
    /// Run it as this user of the branch's image, in a shell of its own
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Run it in this service, in a shell of its own
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or_else(|| "expected a number of seconds above 0".to_owned())
}

/// The user's shell has split and expanded the words, so the branch's must not do that again.
fn line_of(command: OsString, arguments: &[OsString]) -> Result<OsString> {
    if arguments.is_empty() {
        return Ok(command);
    }
    if command.as_encoded_bytes().iter().any(u8::is_ascii_whitespace) {
        let error = Error::invalid(format!("{:?} follows a whole command line", arguments[0]));
        bail!(error.hint("quote all of the command as one argument, or none of it"));
    }
    let words = [&command].into_iter().chain(arguments).map(|word| word.as_encoded_bytes());
    Ok(OsString::from_vec(shlex::bytes::try_join(words)?))
}

impl Exec {
    pub fn run(self, client: &Client) -> Result<u8> {
        let (branch, command) = implied::pair(client, (self.branch, self.command), "a command", Fit::Any)?;
        let mut request = api::Exec::new(branch, line_of(command, &self.arguments)?);
        request.timeout_ms = self.timeout.map(|timeout| milliseconds(timeout).max(1));
        request.mark =
            self.undo.map(|undo| hook(undo, None)).transpose()?.map(|undo| Reversibility::Compensable { undo });
        (request.has_input, request.user, request.service) = (terminal::is_input_piped(), self.user, self.service);
        Ok(status_of(Updates::for_exec().during(|show| client.call_with_input(&request, io::stdin(), show))?))
    }
}

pub fn status_of(executed: api::Executed) -> u8 {
    executed.refusal.iter().for_each(|refusal| eprintln!("error: {}", render::printable(&render::refusal(refusal))));
    executed.status as u8
}

#[derive(Args)]
pub struct Undo {
    branch: Option<String>,
    /// Go back to before the last prompt that has these words
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    to: Option<String>,
    /// Leave that step's processes behind, the agent among them
    #[arg(long)]
    files_only: bool,
    #[command(flatten)]
    format: Format,
}

impl Undo {
    pub fn run(self, client: &Client) -> Result<u8> {
        let mut request = api::Undo::new(implied::branch(client, self.branch, Fit::InUse)?);
        (request.words, request.files_only) = (self.to, self.files_only);
        print(self.format, &[call(client, &request)?], |out, done| render::undone(out, &done[0]))
    }
}

#[derive(Args)]
pub struct Rollback {
    branch: String,
    rev: Option<String>,
    /// Give up its work since the last step, rather than save that first
    #[arg(long)]
    force: bool,
    /// Run nothing until `resume`
    #[arg(long)]
    paused: bool,
    /// Add a user's message to the agent's next model request
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    say: Vec<String>,
    /// Leave the step's processes behind
    #[arg(long)]
    files_only: bool,
    /// Also seed $RANDOM anew, and send signal 62 to each process that handles it
    #[arg(long)]
    reseed: bool,
    #[command(flatten)]
    format: Format,
}

impl Rollback {
    pub fn run(self, client: &Client) -> Result<u8> {
        let (branch, rev) = match (self.branch, self.rev) {
            (branch, Some(step)) if step.starts_with('@') => (branch.clone(), branch + &step),
            (branch, Some(rev)) => (branch, rev),
            (rev, None) if rev.contains('@') => {
                let rev = implied::rev(client, Some(rev), Fit::Any)?;
                (rev.split('@').next().unwrap_or_default().to_owned(), rev)
            }
            (id, None) => implied::pair(client, (id, None), "a step, such as @3,", Fit::Any)?,
        };
        let mut request = api::Rollback::new(branch, rev);
        (request.force, request.files_only, request.reseed) = (self.force, self.files_only, self.reseed);
        (request.paused, request.orders) =
            (self.paused, self.say.into_iter().map(|text| Order::Say { text }).collect());
        print(self.format, &[call(client, &request)?], |out, done| render::rolled_back(out, &done[0]))
    }
}

#[derive(Args)]
pub struct Allow {
    branch: Option<String>,
    /// A name, an address or *.NAME, maybe with :PORT; or one of apt, conda, crates, github, go, huggingface, maven, npm,
    /// nuget, pypi and rubygems
    #[arg(value_name = "HOST")]
    hosts: Vec<HostRule>,
    /// Set a variable for later commands; NAME alone passes on your own value
    #[arg(long, value_name = "NAME=VALUE", value_parser = variables())]
    env: Vec<(String, OsText)>,
    /// Show a private file or folder, read-only
    #[arg(long = "ro", value_name = "PATH")]
    read_only: Vec<PathBuf>,
    /// Show a private file or folder; what the branch writes there stays in the branch
    #[arg(long = "rw", value_name = "PATH")]
    writable: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl Allow {
    pub fn run(self, client: &Client) -> Result<u8> {
        let Self { mut branch, mut hosts, env, read_only, writable, format } = self;
        // Any other word may be a branch's name with a slip in it, and mustn't become another branch's host.
        let is_plainly_a_host =
            |rule: &HostRule| rule.to_string().contains(['.', ':']) || rule.clone().expanded() != [rule.clone()];
        if let Some(host) = branch.as_ref().and_then(|word| word.parse().ok()).filter(is_plainly_a_host)
            && !implied::is_a_branch(client, branch.as_deref().unwrap_or_default())?
        {
            hosts.insert(0, host);
            branch = None;
        }
        let mut request = api::Allow::new(implied::branch(client, branch, Fit::InUse)?);
        let placed = |paths: Vec<PathBuf>| -> io::Result<_> {
            paths.into_iter().map(|path| std::path::absolute(path).map(OsText::from)).collect()
        };
        (request.hosts, request.env) = (hosts, env.into_iter().collect());
        (request.read_only, request.writable) = (placed(read_only)?, placed(writable)?);
        print(format, &[call(client, &request)?], |out, grants| render::allowed(out, &request.branch, &grants[0]))
    }
}

pub fn profiles(client: &Client, name: Option<String>, format: Format) -> Result<u8> {
    let mut all = call(client, &api::ListProfiles::new(std::env::home_dir().unwrap_or_default()))?;
    let Some(name) = name else { return print(format, &all, render::profiles) };
    all.retain(|profile| profile.name == name);
    if all.is_empty() {
        let error = Error::new(ErrorKind::NotFound, format!("there is no profile {name:?}"));
        bail!(error.hint("`coppice profiles` lists them"));
    }
    print(format, &all, |out, all| write!(out, "{}", all[0].text.replace("\r\n", "\n")))
}

pub fn transcript(client: &Client, rev: Option<String>, force: bool, format: Format) -> Result<u8> {
    let mut request = api::BringTranscripts::new(implied::rev(client, rev, Fit::Any)?);
    request.force = force;
    print(format, &call(client, &request)?, |out, paths| {
        paths.iter().try_for_each(|path| writeln!(out, "Wrote {}", one_line(&path.to_string())))
    })
}
