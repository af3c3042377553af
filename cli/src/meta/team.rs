//! `coppice team`.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use coppice_agents::{self as agents, Team, typed_text};
use coppice_runtime::{Client, parse_duration};

use super::arguments::{BudgetedJob, CheckOptions};
use super::{has_target, showing, status_of};
use crate::arguments::Format;
use crate::options::{Options, Profile, milliseconds};
use crate::output::{failure_if, print};
use crate::render::team as render;
use crate::session::SetupOptions;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct TeamArguments {
    #[command(subcommand)]
    look: Option<Look>,
    /// What the team is to achieve
    #[arg(required_unless_present = "goal_file", requires = "scorer")]
    goal: Option<String>,
    /// Read the goal from this file
    #[arg(long, value_name = "FILE", conflicts_with = "goal", requires = "scorer")]
    goal_file: Option<PathBuf>,
    /// How many agents work at once
    #[arg(long, short = 'n', value_name = "N", default_value_t = 4)]
    workers: usize,
    /// Run this once in the project, such as a build; every worker is a fork of what it leaves
    #[arg(long, value_name = "COMMAND")]
    setup: Option<String>,
    /// Give the workers this text, in place of the prompt that has their loop
    #[arg(long = "loop", value_name = "FILE")]
    prompt: Option<PathBuf>,
    /// Stop after this much running time; a team needs this, --total-tokens or --total-calls
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    deadline: Option<Duration>,
    /// Start a worker this often
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "500ms")]
    stagger: Duration,
    /// Nudge a worker that has been idle this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "10m")]
    nudge: Duration,
    /// How long a claim holds
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "30m")]
    claim_time: Duration,
    /// Install the program with this, as on an image that lacks it
    #[arg(long, value_name = "COMMAND")]
    install: Option<String>,
    #[command(flatten)]
    profile: Profile,
    /// An agent to record, in place of the built-in one; the word {prompt} stands for the prompt, which is otherwise its input
    #[arg(last = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    session: SetupOptions,
    #[command(flatten)]
    check: CheckOptions,
    #[command(flatten)]
    job: BudgetedJob,
}

#[derive(Subcommand)]
enum Look {
    /// Show a team's claims, merges, check and spending
    Status {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a team's board, or the entries that match words and "phrases" with AND and OR
    Board {
        name: String,
        query: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Write to a team's channel, or to one worker
    Say {
        name: String,
        #[arg(allow_hyphen_values = true)]
        text: String,
        /// Such as w3
        #[arg(long, value_name = "WORKER")]
        to: Option<String>,
    },
    /// Make a git branch in the project with a commit for each merge; the working tree stays as it is
    Git { name: String, branch: String },
}

fn read(path: &Path) -> Result<String> {
    let read =
        || Some(typed_text(std::fs::File::open(path)?)?).filter(|text| !text.trim().is_empty()).context("it is empty");
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn look(client: &Client, look: Look) -> Result<u8> {
    match look {
        Look::Status { name, format } => {
            print(format, &[agents::team_status(client, &name)?], |out, all| render::status(out, &all[0]))
        }
        Look::Board { name, query, format } => {
            print(format, &agents::search_board(client, &name, query.as_deref())?, render::board)
        }
        Look::Say { name, text, to } => Ok(agents::tell_team(client, &name, to.as_deref(), &text).map(|()| 0)?),
        Look::Git { name, branch } => {
            let count = agents::team_to_git(client, &name, &branch)?;
            failure_if(count == 0, format!("{name} has merged nothing"), None)?;
            Ok(writeln!(std::io::stdout(), "The git branch {branch} has a commit for each of {count} merges")
                .map(|()| 0)?)
        }
    }
}

pub fn run(client: &Client, given: TeamArguments) -> Result<u8> {
    if let Some(wanted) = given.look {
        return look(client, wanted);
    }
    let mut request = Team::default();
    request.goal = given.goal_file.as_deref().map(read).transpose()?.or(given.goal).unwrap_or_default();
    (request.prompt, request.session) = (given.prompt.as_deref().map(read).transpose()?, given.session.read()?);
    (request.workers, request.setup, request.check, request.controls) =
        (given.workers, given.setup, given.check.read()?, given.job.into());
    let (agent, session) = (&mut request.agent, &request.session);
    (agent.model, agent.upstream, agent.settings) =
        (session.model.clone(), session.upstream.clone(), session.settings.clone());
    (agent.program, agent.install) = (given.program.into_iter().map(Into::into).collect(), given.install);
    agent.sandbox = given.profile.for_branch(given.options.create(String::new())?);
    request.dir = agent.sandbox.dir.clone();
    // A proposal that changes a plain path is refused. What a pattern names is only kept from the check.
    let paths = request.controls.protect.extract_if(.., |it| !it.contains(['*', '?']) && !it.starts_with('!'));
    let from_top =
        |path: PathBuf| path.strip_prefix(&request.dir).or(path.strip_prefix(".")).unwrap_or(&path).to_owned();
    request.protected = paths.map(PathBuf::from).map(from_top).collect();
    request.deadline_ms = given.deadline.map(milliseconds);
    [request.stagger_ms, request.nudge_ms, request.claim_ms] =
        [given.stagger, given.nudge, given.claim_time].map(milliseconds);
    let done = showing(|listener| agents::team(client, &request, listener))?;
    print(given.format, &[&done], |out, _| {
        render::status(out, &done.status).and_then(|()| crate::render::jobs::retries(out, &done.job))
    })?;
    status_of(&done.job)?;
    failure_if(
        has_target(&request.check) && !done.status.score.passed,
        format!("{} has ended, and its check doesn't pass", done.job.name),
        None,
    )
}
